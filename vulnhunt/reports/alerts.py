"""Reading another scanner's alerts from SARIF 2.1.0.

Every result comes out as an alert. One that cannot become work has an `outcome` that says why. The scanner's own
suppressions are ignored, since a comment in the target must hide nothing.
"""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from vulnhunt.errors import InputError
from vulnhunt.formats.run import Alert
from vulnhunt.formats.terms import visible
from vulnhunt.reports.placing import Placer, is_absolute

SARIF_BYTES_MAX = 128 << 20
ALERTS_MAX = 100_000
RUNS_MAX = 100
OBJECTS_MAX = 300_000  # or one in every 10 characters, which the tersest scanner is far from
MESSAGE_CHARACTERS_MAX = 1000
URI_CHARACTERS_MAX = 4096

_T = TypeVar("_T")

_CWE = re.compile(r"\bCWE[-_: ]?0*([1-9][0-9]{0,3})\b", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([0-9]{1,3})\}")
_NOT_A_DEFECT = {"pass": "The scanner says that this check passed.", "notApplicable": "The scanner did not apply it."}


class _Node(Struct, frozen=True, rename="camel", gc=False):
    """The parts of SARIF that we use. Scanners write null for what they lack, so nearly everything may be."""


class _Message(_Node, frozen=True):
    text: str | None = None
    markdown: str | None = None
    id: str | None = None
    arguments: tuple[str, ...] | None = None


class _Properties(_Node, frozen=True):
    tags: Any = None
    cwe: Any = None


class _Reference(_Node, frozen=True):
    """To a rule, a taxon, or the component that has them."""

    id: str | None = None
    name: str | None = None
    index: int | None = None
    tool_component: "_Reference | None" = None


class _Relationship(_Node, frozen=True):
    target: _Reference | None = None


class _Rule(_Node, frozen=True):
    id: str | None = None
    short_description: _Message | None = None
    message_strings: dict[str, _Message] | None = None
    relationships: tuple[_Relationship, ...] | None = None
    properties: _Properties | None = None


class _Component(_Node, frozen=True):
    name: str | None = None
    rules: tuple[_Rule, ...] | None = None


class _Tool(_Node, frozen=True):
    driver: _Component
    extensions: tuple[_Component, ...] | None = None


class _ArtifactLocation(_Node, frozen=True):
    uri: str | None = None
    uri_base_id: str | None = None
    index: int | None = None


class _Artifact(_Node, frozen=True):
    location: _ArtifactLocation | None = None


class _Region(_Node, frozen=True):
    start_line: int | None = None


class _PhysicalLocation(_Node, frozen=True):
    artifact_location: _ArtifactLocation | None = None
    region: _Region | None = None


class _Location(_Node, frozen=True):
    physical_location: _PhysicalLocation | None = None


class _Result(_Node, frozen=True):
    rule_id: str | None = None
    rule_index: int | None = None
    rule: _Reference | None = None
    kind: str | None = None
    baseline_state: str | None = None
    message: _Message | None = None
    locations: tuple[_Location, ...] | None = None
    taxa: tuple[_Reference, ...] | None = None
    properties: _Properties | None = None


class _Invocation(_Node, frozen=True):
    execution_successful: bool | None = None


class _Run(_Node, frozen=True):
    tool: _Tool
    results: tuple[_Result, ...] | None = None
    invocations: tuple[_Invocation, ...] | None = None
    artifacts: tuple[_Artifact, ...] | None = None
    taxonomies: tuple[_Component, ...] | None = None
    original_uri_base_ids: dict[str, _ArtifactLocation] | None = None


class _Log(_Node, frozen=True):
    runs: tuple[_Run, ...]


class _RunHeader(_Node, frozen=True):
    results: list[_Node] | None = None


class _Header(_Node, frozen=True):
    """Read first and cheaply, to refuse a file before all of it is built."""

    version: Any = None
    runs: list[_RunHeader] | None = None


def read_alerts(content: bytes, name: str, files: Collection[str], root: str) -> tuple[Alert, ...]:
    """The alerts of the SARIF file `name`, in its order, placed among `files` of the target at `root`."""
    runs = _decode(content, name).runs
    for run in runs:
        failed = any(each.execution_successful is False for each in run.invocations or ())
        if run.results is None or (failed and not run.results):
            raise InputError(f"{name} has no results because its scan failed or did not run. Run the scanner again.")
    placer = Placer(files, root)
    return tuple(alert for run in runs for alert in _Scan(run).alerts(placer))


def _decode(content: bytes, name: str) -> _Log:
    if len(content) > SARIF_BYTES_MAX:
        raise InputError(f"{name} is over the limit of {SARIF_BYTES_MAX >> 20} MiB. Scan with fewer rules.")
    if content.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise InputError(f"{name} is compressed. Unpack it first.")
    try:
        text = content.decode(json.detect_encoding(content))
        if not text.strip():
            raise InputError(f"{name} is empty. Run the scanner again.")
        # An empty object takes three bytes in the file, and some thirty times that in memory.
        if (objects := text.count("{") + text.count("[")) > max(OBJECTS_MAX, len(text) // 10):
            raise InputError(f"{name} has {objects:,} objects with next to nothing in them. Run the scanner again.")
        header = msgspec.json.decode(text, type=_Header)
        if header.runs is None:
            raise InputError(f'{name} is JSON but not SARIF: it has no "runs". Ask the scanner for SARIF output.')
        if header.version not in (None, "2.1.0"):
            raise InputError(f"{name} is SARIF {visible(str(header.version)[:40])}, and only 2.1.0 can be read.")
        if not 0 < len(header.runs) <= RUNS_MAX:
            raise InputError(f"{name} holds {len(header.runs):,} scans, and must hold from 1 to {RUNS_MAX}.")
        if (count := sum(len(run.results or ()) for run in header.runs)) > ALERTS_MAX:
            raise InputError(f"{name} has {count:,} alerts, and the limit is {ALERTS_MAX:,}. Scan with fewer rules.")
        return msgspec.json.decode(text, type=_Log, strict=False)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 (at byte {error.start:,}). Save it as UTF-8.") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not SARIF 2.1.0: {visible(str(error)[:300])}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{name} is not valid JSON: {error}. Give the scanner's SARIF file as it wrote it.") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to be SARIF.") from None


class _Scan:
    """One run of one scanner, with the tables that its results refer to."""

    def __init__(self, run: _Run) -> None:
        self._run = run
        components = (*(run.tool.extensions or ()), run.tool.driver)
        self._rules = {rule.id: rule for component in components for rule in component.rules or ()}
        self._cwes: dict[int, int | None] = {}

    def alerts(self, placer: Placer) -> Iterator[Alert]:
        results = self._run.results or ()
        places = [self._place(result) for result in results]
        placed = placer.place(uri for uri, _ in places if uri)
        for result, (uri, line) in zip(results, places, strict=True):
            rule = self._rule(result)
            yield Alert(
                tool=_line(self._run.tool.driver.name or "unnamed scanner", 200),
                rule=_line(result.rule_id or (result.rule and result.rule.id) or rule.id or "unnamed rule", 200),
                file=placed.get(uri) or _line(uri, 500),
                line=line,
                message=_line(_text(result.message or _Message(), rule), MESSAGE_CHARACTERS_MAX),
                cwe=self._cwe(result.properties, result.taxa or ()) or self._rule_cwe(rule),
                outcome=_obstacle(result, uri, uri in placed, line),
                withdrawn=result.kind in _NOT_A_DEFECT or result.baseline_state == "absent",
            )

    def _place(self, result: _Result) -> tuple[str, int]:
        physical = next(filter(None, (each.physical_location for each in result.locations or ())), None)
        location = physical and physical.artifact_location
        if location and not location.uri and (artifact := _at(self._run.artifacts, location.index)):
            location = artifact.location
        if not (physical and location and location.uri):
            return "", 0
        uri = location.uri[:URI_CHARACTERS_MAX]
        for _ in range(8):  # bases may chain, and a broken file's may loop
            location = (self._run.original_uri_base_ids or {}).get(location.uri_base_id or "")
            if is_absolute(uri) or not location or not location.uri:
                break
            uri = f"{location.uri[:URI_CHARACTERS_MAX].removesuffix('/')}/{uri}"
        line = (physical.region and physical.region.start_line) or 0
        return uri[:URI_CHARACTERS_MAX], line if 0 < line < 2**31 else 0

    def _rule(self, result: _Result) -> _Rule:
        reference = result.rule or _Reference()
        owner = _at(self._run.tool.extensions, reference.tool_component.index) if reference.tool_component else None
        index = reference.index if result.rule_index is None else result.rule_index
        named = self._rules.get(result.rule_id or reference.id or "")
        return named or _at((owner or self._run.tool.driver).rules, index) or _NO_RULE

    def _rule_cwe(self, rule: _Rule) -> int | None:
        if id(rule) not in self._cwes:
            targets = tuple(each.target for each in rule.relationships or () if each.target)
            self._cwes[id(rule)] = self._cwe(rule.properties, targets) or _first_cwe([rule.id])
        return self._cwes[id(rule)]

    def _cwe(self, properties: _Properties | None, taxa: tuple[_Reference, ...]) -> int | None:
        labels: list[object] = []
        if properties:
            stated = properties.cwe if isinstance(properties.cwe, list) else [properties.cwe]
            labels += (f"CWE-{each}" for each in stated if isinstance(each, str | int))
            labels += properties.tags if isinstance(properties.tags, list) else [properties.tags]
        for taxon in taxa:
            owner = taxon.tool_component or _Reference()
            taxonomy = owner.name or (_at(self._run.taxonomies, owner.index) or _Component()).name
            labels.append(f"{(taxonomy or '')[:100]}-{taxon.id}")
        return _first_cwe(labels)


_NO_RULE = _Rule()


def _obstacle(result: _Result, uri: str, placed: bool, line: int) -> str:
    if result.kind in _NOT_A_DEFECT:
        return _NOT_A_DEFECT[result.kind]
    if result.baseline_state == "absent":
        return "The scanner says that it is gone since its baseline."
    if not uri:
        return "It names no file."
    if not placed:
        return "Its file is not among the target's readable files."
    return "" if line else "It names no line."


def _text(message: _Message, rule: _Rule) -> str:
    template = (rule.message_strings or {}).get(message.id or "") or rule.short_description or _Message()
    text = (message.text or message.markdown or template.text or "")[: 4 * MESSAGE_CHARACTERS_MAX]
    if not message.arguments:  # scanners that use no placeholders do not escape their braces either
        return text

    def fill(match: re.Match[str]) -> str:
        argument = _at(message.arguments, int(match[1])) if match[1] else match[0][0]
        return match[0] if argument is None else argument[:200]

    return _PLACEHOLDER.sub(fill, text)


def _first_cwe(labels: list[object]) -> int | None:
    matches = (_CWE.search(label) for label in labels if isinstance(label, str))
    return next((int(match[1]) for match in matches if match), None)


def _at(items: tuple[_T, ...] | None, index: int | None) -> _T | None:
    return items[index] if items and index is not None and 0 <= index < len(items) else None


def _line(text: str, most: int) -> str:
    line = " ".join(text[: 4 * most].split())
    return visible(line[:most]) + ("…" if len(line) > most else "")
