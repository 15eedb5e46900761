"""Which of the things that a snapshot left out may be application code."""

import re

from vulnhunt.method.target.application import is_application
from vulnhunt.method.target.survey import TargetFile
from vulnhunt.source.purposes import classify
from vulnhunt.source.tree import LINK, NOT_SOURCE, SUBMODULE

_NO_CODE = re.compile(
    r"(^|/)(\.[^/]*|(?-i:[A-Z]+)|licen[cs]e|readme)$|(^|/)(\.[^/]+|docs?)/"
    r"|\.(md|mdx|rst|txt|adoc|pdf|png|jpe?g|gif|svg|ico|webp|s?css|woff2?|ttf|po|mo|lock|pem|crt)$",
    re.IGNORECASE,
)


def may_be_application(file: TargetFile) -> bool:
    """Nobody knows what a skipped folder holds, so it counts wherever code in it would. A link may lead to one."""
    if file.skipped is None or file.skipped in NOT_SOURCE:
        return False
    path = file.path.rstrip("/")
    language, purpose = classify(path, "")
    is_open_link = file.skipped == LINK and purpose == "other" and not _NO_CODE.search(path)
    if is_open_link or file.path.endswith("/"):
        inside = classify(f"{path}/any.py", "")[1]
        return inside == "code" or (inside == "vendored" and file.skipped == SUBMODULE)
    return is_application(path, language, purpose)
