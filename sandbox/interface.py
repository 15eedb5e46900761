"""What may be asked of the broker, and what it answers. Importing this costs nothing: no engine is loaded."""

from typing import Literal, TypeAlias

from msgspec import Struct

from actors import Refused, Request

Ending: TypeAlias = Literal["exited", "timeout", "out_of_memory", "process_limit", "disk_limit", "output_limit"]


class SandboxError(Refused):
    """The sandbox could not do this. The message says why, and is fit to show."""


class Limits(Struct, frozen=True, kw_only=True):
    """Every receipt holds these, so it is for `Settings` to say which values may be configured."""

    cpus: float = 1.0
    memory_bytes: int = 1 << 30
    processes: int = 256
    file_bytes: int = 128 << 20
    open_files: int = 1024
    scratch_bytes: int = 256 << 20
    scratch_files: int = 50000
    output_bytes: int = 64 << 10
    wall_clock_s: float = 60.0


class Toolchain(Struct, frozen=True, kw_only=True):
    """What a sandbox has in it. `name` selects it again."""

    name: str
    tools: tuple[tuple[str, str], ...] = ()  # (command, version)
    packages: tuple[tuple[str, str], ...] = ()  # (name, version)
    left_out: tuple[str, ...] = ()  # what `sandbox build` could not get, or gave another version of
    engine: str = "docker"  # what made the containers: "docker" or "bubblewrap"


class Lease(Struct, frozen=True, kw_only=True):
    """One holder's sandbox. Its container starts at first use and lives until `Release`."""

    id: str  # unique among live leases
    group: str  # the broker takes turns between groups
    target: str  # host folder, mounted read-only at /target
    toolchain: str
    urgent: bool = False  # admitted before others
    artifacts: str | None = None  # host folder that `Execute.keep` promotes into; created at first use


class Promoted(Struct, frozen=True):
    path: str  # relative to both scratch and the lease's artifacts
    sha256: str
    size: int


class Execution(Struct, frozen=True, kw_only=True):
    ending: Ending
    exit_status: int | None
    stdout: bytes
    stderr: bytes
    truncated: bool = False
    duration_s: float = 0.0
    promoted: tuple[Promoted, ...] = ()
    refused: tuple[tuple[str, str], ...] = ()  # (declared path, why it was not promoted)


class File(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    content: str


class Reproduction(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One command that shows a defect, and the texts by which its runs are judged."""

    files: tuple[File, ...] = ()
    command: str
    benign_input: str
    hostile_input: str
    ran_text: str
    failure_text: str
    writable_copy: bool = False


class Trial(Struct, frozen=True, kw_only=True):
    name: str
    input: str
    replaced: tuple[File, ...] = ()  # files of the target that have this content instead


class Line(Struct, frozen=True):
    file: str
    line: int


class Watch(Struct, frozen=True):
    """A line to trace. If loading its file is enough to run it, one of the `steps` in a function must run too."""

    cause: Line
    steps: tuple[Line, ...] = ()


class Trace(Struct, frozen=True):
    """What the broker itself saw of a watched line.

    `ran_on_load`: neither it nor any step is in a function. `only_loaded`: it ran, and no step in a function did.
    """

    file: str
    line: int
    seen: Literal["ran", "ran_on_load", "only_loaded", "not_run", "not_traced"]
    why: str = ""  # it was not traced


class Receipt(Struct, frozen=True, kw_only=True):
    """What one trial of a reproduction did. The two texts are sought in raw output."""

    trial: str
    command: str
    input_sha256: str
    file_sha256: tuple[tuple[str, str], ...]
    replaced: tuple[str, ...]
    snapshot: str
    toolchain: Toolchain
    limits: Limits
    ending: Ending
    exit_status: int | None
    output: str  # stdout then stderr, capped
    truncated: bool
    ran_text_seen: bool
    failure_text_seen: bool
    failure_text_in_input: bool = False  # so an echo would show it
    trace: Trace | None = None  # None if no line was watched, or files were replaced


class Prepare(Request[Toolchain], frozen=True, kw_only=True):
    """Prove the controls, unless already proved, and choose the toolchain for `target`.

    With no name, that is what `sandbox build` made for the target's manifests, else the host's.
    """

    target: str
    toolchain: str | None = None


class Control(Struct, frozen=True):
    """One control, and what was seen when it was tried."""

    name: str
    enforced: bool
    evidence: str


class Check(Request[tuple[Control, ...]], frozen=True, kw_only=True):
    """Try every control afresh. One that is not enforced is in the answer; only an unusable engine is an error."""

    toolchain: str | None = None


class Write(Request[None], frozen=True):
    lease: Lease
    file: File


class Execute(Request[Execution], frozen=True, kw_only=True):
    """Run a command in /target. When it is answered or abandoned, none of its processes is left."""

    lease: Lease
    argv: tuple[str, ...]
    timeout_s: float | None = None  # at most, and by default, the limits' wall clock
    env: tuple[tuple[str, str], ...] = ()
    keep: tuple[str, ...] = ()  # files of scratch to promote afterwards


class Replay(Request[tuple[Receipt, ...]], frozen=True, kw_only=True):
    """Run each trial in a clean sandbox. The lease gives target, toolchain and turn; its scratch is not seen."""

    lease: Lease
    snapshot: str  # names the target's content in the receipts
    reproduction: Reproduction
    trials: tuple[Trial, ...]
    watch: Watch | None = None


class Release(Request[None], frozen=True):
    """Remove the lease's container, if it has one. Carried out even if the asker stops waiting."""

    lease: Lease


class Counts(Struct, frozen=True, kw_only=True):
    live: int  # containers now
    running: int  # commands and trials now
    waiting: int  # for a seat or a slot
    started: int  # containers so far
    failed: int  # containers that did not start, or were lost


class ReadCounts(Request[Counts], frozen=True):
    pass


BrokerMessage: TypeAlias = Prepare | Check | Write | Execute | Replay | Release | ReadCounts
