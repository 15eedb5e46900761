"""Which survey and built-in rules these are. Only with the same digest is a cache current, or their silence a fix."""

import hashlib
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# Any other package counts, also a new one: a digest that changes needlessly costs less than a false "fixed".
_NO_SAY_IN_WHAT_IS_FOUND = ("agents", "audit", "cli", "formats", "models", "reports", "service", "store")


def digest_of(package: Path) -> str:
    """Of the rule files, the code that surveys a target and applies them, and the parser."""
    digest = hashlib.sha256(metadata.version("ast-grep-py").encode())
    folders = (each for each in package.iterdir() if each.name not in _NO_SAY_IN_WHAT_IS_FOUND)
    for path in sorted(path for folder in folders for path in folder.glob("**/*") if path.suffix in (".py", ".toml")):
        digest.update(bytes(path.relative_to(package)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


AT_START = digest_of(_PACKAGE)


def in_force() -> str | None:
    """None if the files changed under this process: workers load them afresh, so old and new may have been mixed."""
    try:
        return AT_START if digest_of(_PACKAGE) == AT_START else None
    except (OSError, metadata.PackageNotFoundError):
        return None
