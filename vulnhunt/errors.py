"""The error that is the user's to fix. Anything else that escapes is our bug."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad usage, configuration or input. The message names the cause and what to do."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error that names the nearest of `known`, or nothing."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold()[:200], by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
