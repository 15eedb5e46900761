"""One file in a worker, parsed and lowered at most once however many read it."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from ast_grep_py import SgNode, SgRoot

from vulnhunt.method.target.survey import TargetFile
from vulnhunt.source.languages import LANGUAGES, Language
from vulnhunt.source.lowering.common import Lowering
from vulnhunt.source.surveying.outline import Outline, outline
from vulnhunt.source.text import read_text


class Parsed:
    def __init__(self, file: TargetFile, text: str) -> None:
        self.file, self.text = file, text
        self.language = LANGUAGES.get(file.language, Language())

    @cached_property
    def syntax(self) -> SgNode:
        around, text = self.language.around_code, self.text
        code = re.sub(around, lambda found: ";" + "\n" * found[0].count("\n"), text) if around else text
        return SgRoot(code, self.file.language).root()

    @cached_property
    def outline(self) -> Outline:
        grammar = self.language.grammar
        return outline(self.syntax, self.file.path, grammar) if grammar else Outline({}, 0)

    @cached_property
    def lowered(self) -> Lowering:
        return self.language.front_end.lowering(self.syntax)


def read_file(file: TargetFile, root: Path, readers: Sequence[Callable[[Parsed], object]]) -> list[object]:
    parsed = Parsed(file, read_text(root / file.path))
    return [reader(parsed) for reader in readers]
