"""Which of the things that a snapshot left out may be application code."""

import posixpath
import re
from bisect import bisect
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from vulnhunt.method.target.application import is_application
from vulnhunt.method.target.survey import TargetFile
from vulnhunt.source.purposes import classify
from vulnhunt.source.tree import LINK, LINK_TO_CODE, NOT_SOURCE, SUBMODULE, Tree

_NO_CODE = re.compile(
    r"(^|/)(\.[^/]*|licen[cs]e|readme|copying|notice|authors|change(s|log)|version)$|(^|/)(\.[^/]+|docs?)/"
    r"|\.(md|mdx|rst|txt|adoc|pdf|png|jpe?g|gif|svg|ico|webp|s?css|woff2?|ttf|po|mo|lock|pem|crt)$",
    re.IGNORECASE,
)
_HOPS_MAX = 8


def may_be_application(file: TargetFile) -> bool:
    """Nobody knows what a skipped folder holds, so it counts wherever code in it would. A link may lead to one."""
    if file.skipped is None or file.skipped in NOT_SOURCE:
        return False
    if file.skipped == LINK_TO_CODE:
        return True
    path = file.path.rstrip("/")
    language, purpose = classify(path, "")
    is_open_link = file.skipped == LINK and purpose == "other" and not _NO_CODE.search(path)
    if is_open_link or file.path.endswith("/"):
        inside = classify(f"{path}/any.py", "")[1]
        return inside == "code" or (inside == "vendored" and file.skipped == SUBMODULE)
    return is_application(path, language, purpose)


def with_links_judged(tree: Tree) -> Iterator[TargetFile]:
    """The tree's files in order. A link's name can be anything, so one that looks harmless is judged by its end too."""
    paths = sorted(tree.files)
    for file in map(tree.files.__getitem__, paths):
        hides_code = file.skipped == LINK and not may_be_application(file) and _hides_code(file.path, tree, paths)
        yield replace(file, skipped=LINK_TO_CODE) if hides_code else file


def _hides_code(link: str, tree: Tree, paths: Sequence[str]) -> bool:
    """Whether what lies behind it would be application code under the link's name, and is not under its own."""
    if classify(f"{link}/any.py", "")[1] != "code":
        return False
    end = link
    for _ in range(_HOPS_MAX):
        if end in tree.links:
            end = posixpath.normpath(posixpath.join(posixpath.dirname(end), tree.links[end]))
    if end == "." or (end in tree.files and end not in tree.links):
        return False
    inside = [tree.files[path] for path in paths[bisect(paths, f"{end}/") : bisect(paths, f"{end}0")]]
    if not inside:  # it leads out of the snapshot, where only its name tells
        name = posixpath.basename(end)
        return classify(name, "")[1] == "other" and not _NO_CODE.search(name)
    return any(
        is_application(file.path, *classify(link + file.path.removeprefix(end), ""))
        and not is_application(file.path, file.language, file.purpose)
        for file in inside
    )
