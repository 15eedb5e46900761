"""The system call filter, compiled for this machine by libseccomp. All of it blocks."""

import ctypes
import errno
import os
import platform
import re
import resource
import socket
from collections.abc import Iterator
from importlib.resources import files

from sandbox.interface import SandboxError

_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_NOT_EQUAL, _EQUAL, _MASKED_EQUAL = 1, 4, 7
_NEW_NAMESPACES = 0x7E020000  # every CLONE_NEW flag of clone()
_PERSONALITIES = (0, 0x0040000, 0xFFFFFFFF)  # the usual one, no random addresses, and the question
_LIMITS = 16


class _Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("operator", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def _rules() -> Iterator[tuple[str, int, list[tuple[int, ...]]]]:
    """(call, action, conditions). Arguments are matched whole, so stray high bits match nothing and are refused."""
    for name in re.sub("#.*", "", files(__package__).joinpath("system_calls.txt").read_text()).split():
        yield name, _ALLOW, []
    yield "clone", _ALLOW, [(int(platform.machine().startswith("s390")), _MASKED_EQUAL, _NEW_NAMESPACES, 0)]
    for personality in _PERSONALITIES:
        yield "personality", _ALLOW, [(0, _EQUAL, personality)]
    yield "socketpair", _ALLOW, [(0, _EQUAL, socket.AF_UNIX)]
    yield "socket", _ALLOW, [(0, _EQUAL, socket.AF_NETLINK), (2, _EQUAL, socket.NETLINK_ROUTE)]
    # Other families may load a module, and AF_VSOCK reaches a hypervisor from any network namespace.
    for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6):
        yield "socket", _ALLOW, [(0, _EQUAL, family)]
    for limit in set(range(_LIMITS)) - {resource.RLIMIT_CORE}:
        yield "setrlimit", _ALLOW, [(0, _EQUAL, limit)]
        yield "prlimit64", _ALLOW, [(1, _EQUAL, limit)]
    # A core limit of 0 would start the host's crash handler again. Setting it succeeds, and changes nothing.
    yield "setrlimit", _ERRNO, [(0, _EQUAL, resource.RLIMIT_CORE)]
    yield "prlimit64", _ERRNO, [(1, _EQUAL, resource.RLIMIT_CORE), (2, _NOT_EQUAL, 0)]
    yield "prlimit64", _ALLOW, [(1, _EQUAL, resource.RLIMIT_CORE), (2, _EQUAL, 0)]


def compiled() -> bytes:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise SandboxError("the system call filter needs libseccomp: `sudo apt install libseccomp2`") from None
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(_ERRNO | errno.ENOSYS)))
    try:
        for name, action, conditions in _rules():
            if (number := library.seccomp_syscall_resolve_name(name.encode())) != -1:
                array = (_Comparison * len(conditions))(*(_Comparison(*each) for each in conditions))
                _must(name, library.seccomp_rule_add_array(context, ctypes.c_uint32(action), number, len(array), array))
        with open(os.memfd_create("filter"), "r+b") as file:
            _must("the whole", library.seccomp_export_bpf(context, file.fileno()))
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)


def _must(what: str, result: int) -> None:
    if result < 0:
        raise SandboxError(f"libseccomp cannot compile the system call filter ({what}: {os.strerror(-result)})")
