"""Reading for an agent, with a record of each line that it was served."""

from vulnhunt.agents.interface import ToolError
from vulnhunt.method.target.lines import Lines, Pieces
from vulnhunt.method.target.survey import Range
from vulnhunt.source.interface import Source, SourceError


class Serving:
    """The part of `Tools` that every kind has."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.served = Lines()
        self.pieces = Pieces()

    async def read(self, lines: Range) -> tuple[str, ...]:
        try:
            text = await self.source.lines(lines.path)
        except SourceError as error:
            raise ToolError(str(error)) from None
        first = max(1, lines.first)
        served = text[first - 1 : max(0, lines.last)]
        self.served.add(Range(lines.path, first, first + len(served) - 1))
        return served
