"""Which paths the operator asked for."""

from vulnhunt.method.state.rows import Spec
from vulnhunt.method.target.lines import is_under
from vulnhunt.method.target.patterns import Pattern


class Wanted:
    """Those that --scope and the exclusions leave in."""

    def __init__(self, spec: Spec) -> None:
        self._folders = spec.scope or ("",)
        self._exclusions = [Pattern(each) for each in spec.exclude]

    def __contains__(self, path: str) -> bool:
        return any(is_under(path, each) for each in self._folders) and not self.excludes(path)

    def excludes(self, path: str) -> bool:
        return any(each.matches(path) for each in self._exclusions)
