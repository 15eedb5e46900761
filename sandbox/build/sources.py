"""A wheel from a source archive of pure Python, by moving files. Its build script is not run.

setuptools leaves its own account of the package in the archive: which folders are importable, and what they need.
"""

import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

_COMPILED = (".c", ".cc", ".cpp", ".pyx", ".rs")
_BYTES_MAX, _FILES_MAX = 200 << 20, 50_000


def repack(archive: Path, wheel: Path) -> None:
    """`wheel` is named NAME-VERSION-py3-none-any.whl. Raises `ValueError` unless the archive is that simple."""
    files = _files(archive)
    accounts = [posixpath.dirname(path) for path in files if path.endswith(".egg-info/top_level.txt")]
    if not accounts or any(path.endswith(_COMPILED) for path in files):
        raise ValueError("it has to be built")
    account = min(accounts, key=len)
    root = posixpath.dirname(account) + "/"
    tops = set(files[f"{account}/top_level.txt"].decode().split())
    below = {path.removeprefix(root): content for path, content in files.items() if path.startswith(root)}
    kept = {path: content for path, content in below.items() if path.split("/")[0].removesuffix(".py") in tops}
    if not kept:
        raise ValueError("its packages are not beside its account of them")
    name, version = wheel.name.split("-")[:2]
    needs = _requirements(files.get(f"{account}/requires.txt", b"").decode())
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    about = {
        "METADATA": "\n".join(metadata).encode(),
        "WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": b"",
        "entry_points.txt": files.get(f"{account}/entry_points.txt", b""),
    }
    with ZipFile(wheel, "w") as packed:
        for path, content in (
            kept | {f"{name}-{version}.dist-info/{key}": text for key, text in about.items()}
        ).items():
            packed.writestr(path, content)


def _files(archive: Path) -> dict[str, bytes]:
    files, size = {}, 0
    try:
        with tarfile.open(archive) as tar:
            for count, member in enumerate(tar):
                if (size := size + member.size) > _BYTES_MAX or count > _FILES_MAX:
                    raise ValueError("it is too large")
                if member.isreg() and (content := tar.extractfile(member)):
                    files[member.name] = content.read()
    except (tarfile.TarError, EOFError):
        raise ValueError("it is not a tar archive") from None
    return files


def _requirements(text: str) -> Iterator[str]:
    """From requires.txt, whose sections are headed [extra:marker]."""
    conditions: list[str] = []
    for line in filter(None, map(str.strip, text.splitlines())):
        if heading := re.fullmatch(r"\[([^:]*):?(.*)\]", line):
            conditions = [f"extra == '{heading[1]}'"] * bool(heading[1]) + [f"({heading[2]})"] * bool(heading[2])
        else:
            yield f"{line}; {' and '.join(conditions)}" if conditions else line
