"""The patterns that exclude paths. They read like those of .gitignore, but brackets are plain: routes have them."""

from fnmatch import fnmatchcase

from vulnhunt.errors import InputError

_LENGTH_MAX = 500


class Pattern:
    def __init__(self, text: str) -> None:
        names = [name for name in text.replace("\\", "/").strip().split("/") if name not in ("", ".")]
        if not names or ".." in names or len(text) > _LENGTH_MAX or not text.isprintable():
            raise InputError(f"The exclusion {text[:100]!r} must name something inside the target, as legacy/ does.")
        if text.startswith("!"):
            raise InputError(f"The exclusion {text!r} starts with '!', but exclusions have no exceptions.")
        anchored = len(names) > 1 or text.startswith(("/", "./"))
        self._names = [name.replace("[", "[[]") for name in (names if anchored else ["**", *names])]

    def matches(self, path: str) -> bool:
        """Also whatever lies in a folder that it matches."""
        parts = path.rstrip("/").split("/")
        reached = {0}  # how many of the path's parts the names so far can have matched
        for name in self._names:
            if name == "**":
                reached = set(range(min(reached), len(parts) + 1))
            elif not (reached := {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], name)}):
                return False
        return True
