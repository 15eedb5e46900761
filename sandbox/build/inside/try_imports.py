"""Try the imports of packages that the files in /target always make, and print a JSON line for each package.

A line is [package, a file that imports it, why that failed or null]. A file that cannot be parsed gets one too.
"""

import ast
import importlib
import json
import os
import re
import signal
import sys
import warnings
from contextlib import suppress

_NOT_THE_PRODUCT = re.compile(
    r"\..*|(.*_)?tests?(_.*)?|testing|conftest|setup|docs?|examples?|benchmarks?|node_modules|site-packages"
)
_SECONDS_EACH = 30


def say(package: str, path: str, error: object) -> None:
    why = error and f"{type(error).__name__}: {error}"[:300]
    os.write(1, json.dumps([package, path, why]).encode() + b"\n")


def imports() -> "dict[str, list[tuple[str, str, str]]]":
    """By package: (module, name taken from it, file). Those in a function or under a condition may be optional."""
    found: "dict[str, list[tuple[str, str, str]]]" = {}
    own = set()
    for folder, folders, files in os.walk("."):
        folders[:] = sorted(name for name in folders if not _NOT_THE_PRODUCT.fullmatch(name))
        for name in sorted(name for name in files if name.endswith(".py") and "pyvenv.cfg" not in files):
            path = os.path.join(folder, name)[2:]
            # Within a package, a module's name hides no other package.
            own.update(path[:-3].split("/")[: 1 if "__init__.py" in files and folder != "." else None])
            if not os.path.exists(os.path.join(folder, "..", "__init__.py")):
                own.add(os.path.basename(folder))
            if _NOT_THE_PRODUCT.fullmatch(name[:-3]) or os.path.islink(path):
                continue
            try:
                with open(path, "rb") as file:
                    body = ast.parse(file.read(), path).body
            except (SyntaxError, ValueError, RecursionError, MemoryError, OSError) as error:
                say(path, path, error)
                continue
            for node in body:
                pairs = [(alias.name, "") for alias in node.names] if isinstance(node, ast.Import) else []
                if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    pairs = [(node.module, alias.name.strip("*")) for alias in node.names]
                for module, taken in pairs:
                    found.setdefault(module.partition(".")[0], []).append((module, taken, path))
        if "pyvenv.cfg" in files:
            folders.clear()
    return {package: uses for package, uses in found.items() if package not in own}


def attempt(package: str, uses: "list[tuple[str, str, str]]") -> "tuple[str, object]":
    for module, taken, path in uses:
        try:
            loaded = importlib.import_module(module)
            if taken and not hasattr(loaded, taken):
                try:
                    importlib.import_module(module + "." + taken)
                except ModuleNotFoundError:
                    return path, ImportError(f"cannot import name {taken!r} from {module!r}")
        except (ImportError, SyntaxError, OSError) as error:
            return path, error
        except BaseException as error:
            # Much of a framework loads only once the application has configured it.
            if package not in sys.modules and type(error).__module__ == "builtins":
                return path, error
    return uses[0][2], None


def main() -> None:
    warnings.simplefilter("ignore")
    for package, uses in sorted(imports().items()):
        if not os.fork():
            signal.alarm(_SECONDS_EACH)
            kept = os.dup(1)
            os.dup2(2, 1)
            with suppress(BaseException):
                path, error = attempt(package, uses)
                os.dup2(kept, 1)
                say(package, path, error)
                os._exit(0)
            os._exit(1)
        if os.wait()[1]:
            say(package, uses[0][2], RuntimeError("the import crashed or did not finish"))


if __name__ == "__main__":
    main()
