"""Compile the Python files in /target, and write a zip file of the bytecode to standard output."""

import os
import py_compile
import sys
import warnings
import zipfile
from contextlib import suppress
from importlib.util import cache_from_source


def main(mounted_at: str) -> None:
    warnings.simplefilter("ignore")
    with zipfile.ZipFile(sys.stdout.buffer, "w") as packed:
        for folder, folders, files in os.walk("."):
            folders[:] = [name for name in folders if name != "tests"]
            for path in (os.path.join(folder, name)[2:] for name in files if name.endswith(".py")):
                with suppress(py_compile.PyCompileError, OSError):
                    py_compile.compile(path, "/scratch/one.pyc", os.path.join(mounted_at, path), doraise=True)
                    packed.write("/scratch/one.pyc", cache_from_source(path))


if __name__ == "__main__":
    main(sys.argv[1])
