"""Work that goes wrong in a worker."""

import os
import signal
import time
from pathlib import Path

from vulnhunt.source.surveying import single


def behave(how):
    if how == "hang":
        time.sleep(100)
    elif how == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif how == "memory":
        return bytes(8 * 2**30)
    elif how == "nest":
        return behave(how)
    elif how == "raise":
        raise KeyError(how)
    return how


def killed_once(marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return marker


def symbols_of(parsed):
    behave(parsed.file.path.removesuffix(".py"))
    return single.symbols_of(parsed)


def read(parsed):
    """Stands for any reader, and fails in the way that a file is named after."""
    behave(parsed.file.path.removesuffix(".py"))


def killed(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def link(pickled, location):
    if any(b"unlinkable" in module for module in pickled):
        behave("crash")
    return single.link(pickled, location)
