"""What a run of the interpreter leaves behind: input at sinks, and input that is stored."""

from msgspec import Struct

from vulnhunt.analyst.flow.values import Taint
from vulnhunt.analyst.interface import Input
from vulnhunt.analyst.outputs import Output


class Site(Struct, frozen=True, gc=False):
    path: str
    line: int
    last_line: int


class Hit(Struct, frozen=True):
    """Input at a sink. Whether it may do harm is judged at the end, when a summary's placeholders are filled in."""

    sink: int  # into Library.sinks; or RENDERED, SHOWN or UNFOLLOWED
    site: Site
    call: str
    taint: Taint
    # For RENDERED: the template, the variable, its member that holds the input, and all its members.
    # For UNFOLLOWED: why. Else a pattern's place.
    detail: tuple[str, ...] = ()
    output: Output | None = None  # for SHOWN: where a template writes it

    @property
    def called(self) -> str:
        """For a reader."""
        return self.call.replace("<", "").replace(">", "").strip("?.=")


RENDERED, SHOWN, UNFOLLOWED = -1, -2, -3


class Write(Struct, frozen=True):
    """Input that is stored."""

    record: str
    field: str  # ANY if the request chooses it
    site: Site
    taint: Taint
    narrow: frozenset[str] = frozenset()  # the record's fields that hold no text, if its class is known


class Effects:
    """What running some code did, besides giving a value."""

    def __init__(self) -> None:
        self.hits: dict[object, Hit] = {}
        self.inputs: set[Input] = set()
        # What a schema holds to a number, a choice or a pattern, by channel and keys: surely, or in some of its forms.
        self.narrowed: dict[tuple[str, ...], bool] = {}
        self.declared: set[str] = set()  # the keys of those schemas
        self.consults = False  # it gave input to a library function of which the rules say nothing
        self.dangers: dict[Site, tuple[str, str]] = {}  # its own dangerous calls on unknown text: (call, weakness)
        self.writes: dict[object, Write] = {}

    def add(self, hit: Hit) -> None:
        self.hits.setdefault((hit.sink, hit.site, hit.taint.key, hit.detail, hit.output), hit)

    def store(self, write: Write) -> None:
        self.writes.setdefault((write.record, write.field, write.taint.key), write)
