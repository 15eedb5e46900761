"""A finding's trials before and after a patch."""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec.structs import replace

from actors import ActorError, Address
from sandbox.interface import (
    BrokerMessage,
    File,
    Lease,
    Line,
    Receipt,
    Replay,
    Reproduction,
    SandboxError,
    Toolchain,
    Trial,
    Watch,
)
from vulnhunt.agents.patching import ends
from vulnhunt.analyst.proof.bundle import is_copied
from vulnhunt.analyst.proof.unpinning import mishap
from vulnhunt.formats.fixes import Tried
from vulnhunt.formats.project import Tests
from vulnhunt.method.contract import fixing, proof, replaying
from vulnhunt.service.replays import REPLAY_S
from vulnhunt.source.interface import Source
from vulnhunt.source.patches import Change

_STATUS = re.compile(r" answered (\d)\d\d$")
# The analyst's harness prints none of the target's answer. In lower case, an answer cannot pass for its own two texts.
_PRINTS_ANSWER = """

def _with_answer(self, *arguments, attempt=Observer.attempt):
    effect = attempt(self, *arguments)
    if self.response and not self.case["calls"]:
        self.outcome += "\\n" + self.response.getheader("Location", "") + self.response.text[:30000]
    for text in {texts!r}:
        self.outcome = self.outcome.replace(text, text.lower())
    return effect


Observer.attempt = _with_answer
"""


class Undecided(Exception):
    """The trials of this finding cannot be run or judged. The message says why."""


def printing_answers(unpinned: Reproduction) -> Reproduction:
    addition = _PRINTS_ANSWER.format(texts=(unpinned.ran_text, unpinned.failure_text))
    files = (
        File(f.path, f.content + addition * (f.path == "observe.py" and "self.anywhere" in f.content))
        for f in unpinned.files
    )
    return replace(unpinned, files=tuple(files))


class Runner:
    """Runs trials on one source, each once, and keeps their receipts."""

    def __init__(
        self, side: Literal["original", "patched"], source: Source, broker: Address[BrokerMessage], toolchain: Toolchain
    ) -> None:
        self.side, self.source, self.broker, self.toolchain = side, source, broker, toolchain
        self.tried: list[Tried] = []
        self._known: dict[tuple[Reproduction, Watch | None, str, tuple[File, ...]], Receipt] = {}

    def lease(self) -> Lease:
        return Lease(
            id=f"fix-{secrets.token_hex(6)}", group="fix", target=str(self.source.root), toolchain=self.toolchain.name
        )

    async def run(
        self, reproduction: Reproduction, trials: Iterable[Trial], watch: Watch | None = None
    ) -> list[Receipt]:
        keyed = [((reproduction, watch, each.input, each.replaced), each) for each in trials]
        if new := {key: each for key, each in reversed(keyed) if key not in self._known}:
            snapshot, wanted = self.source.manifest.source_ref.snapshot, tuple(reversed(new.values()))
            asked = Replay(lease=self.lease(), snapshot=snapshot, reproduction=reproduction, trials=wanted, watch=watch)
            try:
                receipts = await self.broker.ask(asked, timeout_s=REPLAY_S)
            except (SandboxError, ActorError) as error:
                raise Undecided(f"The sandbox failed: {error}") from None
            for (key, trial), receipt in zip(reversed(new.items()), receipts, strict=True):
                self._known[key] = receipt
                self.tried.append(Tried(source=self.side, input=trial.input, receipt=receipt))
        return [self._known[key] for key, _ in keyed]

    async def test(self, tests: Tests) -> Receipt:
        as_reproduction = Reproduction(
            command=tests.command,
            benign_input="",
            hostile_input="",
            ran_text=tests.prints,
            failure_text=secrets.token_hex(16),
            writable_copy=is_copied(self.source),
        )
        return (await self.run(as_reproduction, [Trial(name="tests", input="")]))[0]


def told(receipt: Receipt) -> str:
    ending = f"exit status {receipt.exit_status}" if receipt.ending == "exited" else receipt.ending.replace("_", " ")
    return f"({ending})\n{ends(receipt.output)}"


def _first_line(receipt: Receipt) -> str:
    return receipt.output.partition("\n")[0]


def _status_class(receipt: Receipt) -> str:
    """The first digit of the HTTP status that the analyst's harness printed. Empty if it printed none."""
    found = _STATUS.search(_first_line(receipt))
    return found[1] if found else ""


def moved(line: Line, changes: Mapping[str, Change]) -> Line:
    return Line(line.file, changes[line.file].successor(line.line)[0]) if line.file in changes else line


class Finding:
    """A confirmed finding's reproduction, on the original source. Call `reproduces` first."""

    benign: Receipt
    hostile: Receipt

    def __init__(
        self, original: Runner, reproduction: Reproduction, watch: Watch, traced: Iterable[str], *, is_analysts: bool
    ) -> None:
        self.original, self.reproduction, self.watch, self.is_analysts = original, reproduction, watch, is_analysts
        self.traced = frozenset(traced)
        *self._pair, self._emptying = proof.trials(reproduction, self.traced)

    async def reproduces(self) -> bool:
        self.benign, self.hostile = await self.original.run(self.reproduction, self._pair, self.watch)
        return self.benign.ran_text_seen and not self.benign.failure_text_seen and self.hostile.failure_text_seen

    @property
    def benign_was_refused(self) -> bool:
        """The analyst makes its benign input up. One that the target never served shows no feature to keep."""
        return self.is_analysts and _status_class(self.benign) == "4"

    def emptied(self, given: str) -> Trial:
        return replace(self._emptying, input=given)

    def watch_after(self, changes: Mapping[str, Change], cause: Line | None = None) -> Watch:
        return Watch(
            moved(cause or self.watch.cause, changes), tuple(moved(each, changes) for each in self.watch.steps)
        )

    async def pair(self, patched: Runner, changes: Mapping[str, Change]) -> list[Receipt]:
        return await patched.run(self.reproduction, self._pair, self.watch_after(changes))

    async def refusal(self, patched: Runner, changes: Mapping[str, Change]) -> str:
        """Why the reproduction does not show this patch to be a fix. Empty if it does."""
        benign, hostile = await self.pair(patched, changes)
        answer, reason = replaying.judge(benign, hostile, self.hostile, self.benign)
        wrong = reason if answer != "fixed" else self._answer_differs(benign, hostile)
        if wrong := wrong or await self._feature_gone(patched, changes):
            return f"{wrong}\nThe benign trial {told(benign)}\nThe hostile trial {told(hostile)}"
        (emptied,) = await patched.run(self.reproduction, [self.emptied(self.reproduction.benign_input)])
        if not replaying.shows_target_ran(benign, emptied):
            return "The benign trial goes the same way with the traced files emptied, so it no longer runs them."
        return ""

    def _answer_differs(self, benign: Receipt, hostile: Receipt) -> str:
        if not self.is_analysts:
            return ""
        was, status = _status_class(self.benign), _status_class(benign)
        if was and status and was < "4" and status != was:
            return f"The benign input no longer works: {_first_line(benign)}"
        return mishap(benign, hostile, self.benign)

    async def _feature_gone(self, patched: Runner, changes: Mapping[str, Change]) -> str:
        """The root cause must run as before. Where the patch leaves that line alone, so must the sink."""
        for line in dict.fromkeys((self.watch.cause, *self.watch.steps[-1:])):
            (before,) = await self.original.run(self.reproduction, self._pair[:1], Watch(line, self.watch.steps))
            _, old, new = changes[line.file].successor(line.line) if line.file in changes else (0, "", None)
            if not fixing.is_unrun(before):
                place = f"{line.file}:{line.line}"
                if fixing.became_constant(old, new or ()):
                    return f"The patch puts a constant in place of the work at {place}, which removes the feature."
                (after,) = await patched.run(self.reproduction, self._pair[:1], self.watch_after(changes, line))
                if fixing.is_unrun(after) and not self.benign_was_refused:
                    return f"The benign input no longer runs {place} or what replaces it, so the feature is gone."
            if new is not None:
                break
        return ""
