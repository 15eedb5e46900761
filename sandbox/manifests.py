"""Finding a target's dependency manifests, and the hash by which its toolchain is found again. All of it blocks."""

import codecs
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

_NAMED = {
    *("pyproject.toml", "setup.cfg", "setup.py", "Pipfile", "Pipfile.lock", "poetry.lock", "pdm.lock", "uv.lock"),
    *("package.json", "package-lock.json", "npm-shrinkwrap.json", "yarn.lock"),
}
_REQUIREMENTS = re.compile(r"(^|/)([^/]*requirements?[^/]*|requirements/[^/]+)\.(txt|in|pip)$", re.IGNORECASE)
# Files that say which runtimes and services the target needs.
_SET_UP = re.compile(
    r"\.(python-version|node-version|nvmrc|tool-versions)|runtime\.txt|\.?mise\.toml|environment\.ya?ml"
    r"|(?i:(.*\.)?(docker|container)file([.-].*)?)|(docker-)?compose.*\.ya?ml|\.?env(\..*)?|.*\.env"
    r"|(.*_)?(settings|config)\.py"
)
_INCLUDE = re.compile(r"^[ \t]*(-r|-c|--requirement|--constraint)[ \t=]*[\"']?([^\s\"'#]+)", re.MULTILINE)
_INSTALLED = {"node_modules", "site-packages", "bower_components", "__pycache__"}
_BOMS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
DEPTH_MAX, FILES_MAX, FILE_BYTES_MAX = 5, 500, 32 << 20
_SET_UP_BYTES_MAX = 256 << 10


class Manifests(Struct, frozen=True):
    texts: dict[str, str]  # by path, those nearest the root first
    constraints: frozenset[str]  # requirement files that only limit versions
    skipped: tuple[str, ...]  # why some could not be read
    digest: str
    set_up: dict[str, str]  # by path too; they are no part of the digest


def read(target: Path) -> Manifests:
    paths = sorted(_walk(target), key=lambda path: (path.count("/"), len(path), path))
    wanted = [path for path in paths if posixpath.basename(path) in _NAMED or _REQUIREMENTS.search(path)]
    texts: dict[str, str] = {}
    skipped: list[str] = []
    constraints: set[str] = set()
    for path in wanted:  # grows as includes are met
        if len(texts) == FILES_MAX:
            skipped.append(f"{path} and later manifests: at most {FILES_MAX} are read")
            break
        try:
            texts[path] = _text(target, path)
        except OSError as error:
            skipped.append(f"{path}: {error.strerror}")
            continue
        for option, name in () if posixpath.basename(path) in _NAMED else _INCLUDE.findall(texts[path]):
            included = posixpath.normpath(posixpath.join(posixpath.dirname(path), name.replace("\\", "/")))
            if "://" in name or "\0" in name or included.startswith(("/", "../")):
                skipped.append(f"{path}: a file from outside the target is not included")
            elif included not in wanted:
                wanted.append(included)
                if option in ("-c", "--constraint"):
                    constraints.add(included)
    # Targets with no manifest must not all share one toolchain, so theirs goes by the names of their source files.
    keyed = sorted(texts.items()) or [(path, "") for path in paths if path.endswith((".py", ".js", ".ts"))]
    digest = sha256(ascii(keyed).encode()).hexdigest()[:16]
    return Manifests(texts, frozenset(constraints), tuple(skipped), digest, dict(_set_up(target, paths)))


def _set_up(target: Path, paths: list[str]) -> Iterator[tuple[str, str]]:
    for path in [path for path in paths if _SET_UP.fullmatch(posixpath.basename(path))][:FILES_MAX]:
        with suppress(OSError):
            if (target / path).stat().st_size <= _SET_UP_BYTES_MAX:
                yield path, _text(target, path)


def _walk(target: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(target):
        parts = Path(folder).relative_to(target).parts
        if parts and ("pyvenv.cfg" in files or "conda-meta" in folders):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in _INSTALLED and len(parts) < DEPTH_MAX]
        yield from ("/".join((*parts, name)) for name in files if not os.path.islink(os.path.join(folder, name)))


def _text(target: Path, path: str) -> str:
    file = target.resolve() / path
    if os.path.realpath(file) != str(file) or not file.is_file():
        raise OSError(0, "it is missing, a link or not a regular file")
    if file.stat().st_size > FILE_BYTES_MAX:
        raise OSError(0, f"it is over {FILE_BYTES_MAX >> 20} MiB")
    content = file.read_bytes()
    encoding = next((name for bom, name in _BOMS if content.startswith(bom)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    return re.sub("\r\n?", "\n", content.decode(encoding, errors="replace"))
