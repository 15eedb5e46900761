"""What a model is shown of each submission's shape, and the limits that every agent is held to.

Nothing that is stored is read through these, so they can be tightened or reworded at any time.
"""

import functools
import operator
from collections.abc import Hashable
from types import UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, cast, get_args, get_origin

import msgspec
from msgspec import Meta

from sandbox.interface import File, Reproduction
from vulnhunt.method.contract import submissions as said

T = TypeVar("T")

Line: TypeAlias = Annotated[str, Meta(min_length=1, max_length=2000)]
Prose: TypeAlias = Annotated[str, Meta(min_length=1, max_length=8000)]


def _line(description: str | None = None) -> Meta:
    return Meta(min_length=1, max_length=2000, description=description)


_HANDLES = Meta(min_length=1, max_length=1000, description='Unit ids, like "u7".')
_CHECKS = {"checks": Meta(min_length=1, max_length=20)}
_CORRECTION = {"claim": Meta(description="Only if the claim as given needs correcting.")}
_OTHERS = {"other_defects": Meta(max_length=5, description="Separate root causes that you met.")}

# For each field, limits to add to its type, or a whole type to use instead.
FIELDS: dict[type, dict[str, Any]] = {
    said.Cite: {"line": Meta(ge=1), "quote": _line("Text copied from that one line."), "description": Line},
    said.Claim: {
        "title": Meta(min_length=1, max_length=200),
        "description": Prose,
        "cwe": Meta(ge=1, le=9999),
        "attacker": _line("Who can do it, and with what access."),
        "affected": _line("Whose data or authority is harmed."),
        "root_cause": Meta(description="The line that a fix would change, and what is wrong with it."),
        "trace": Meta(min_length=1, max_length=40, description="Entry point first, sink last."),
        "facts": Meta(description="Ids of the operator's facts that this rests on."),
        "places": Meta(max_length=30, description="Other lines with this cause and fix."),
        "access": Meta(description="Always give the least that is needed."),
    },
    said.Checked: {
        "paths": Meta(min_length=1, max_length=1000, description="Files that you read for it."),
        "invariant": _line("What must hold."),
        "result": _line("What you saw."),
        "run": Meta(description="The number of the `run` call that shows it, if any."),
    },
    said.Surface: {"symbol": Meta(description="As `outline` names it; leave out for the whole file."), "reason": Line},
    said.Invariant: {"statement": Line},
    said.DomainChoice: {
        "files": Meta(min_length=1, max_length=20, description="Where that boundary is."),
        "reason": Line,
    },
    said.Focus: {"question": Line},
    said.StartProposal: {
        "variables": Annotated[tuple[Line, ...], Meta(max_length=50, description="NAME=VALUE, with dummy values.")],
        "setup": Annotated[tuple[Line, ...], Meta(max_length=10)],
        "serve": _line("A command for sh that serves until it is killed."),
    },
    said.Trust: {
        "actor": Meta(min_length=1, max_length=200),
        "power": Meta(min_length=1, max_length=400),
        "cites": Meta(max_length=3),
    },
    said.Recon: {
        "start": Meta(description="Only if you are told that the application did not start."),
        "trust": Meta(max_length=12),
        "summary": Meta(min_length=1, max_length=3000, description="Plain text, at most 240 words."),
        "valuable": Meta(max_length=50, description="Files that guard the most."),
        "surfaces": Meta(max_length=100),
        "invariants": Meta(max_length=30),
        "domains": Meta(max_length=10),
        "focus": Meta(max_length=2),
    },
    said.Answer: {
        "units": _HANDLES,
        "checks": Meta(max_length=20, description="Required unless not_reached."),
        "unresolved": Annotated[tuple[Line, ...], Meta(max_length=20, description="Required if blocked.")],
    },
    said.Found: {"units": _HANDLES, "checks": Meta(max_length=5, description="Of this claim alone, for its verifier.")},
    said.Merge: {"candidates": Meta(min_length=2, max_length=30, description="Their ids.")},
    said.Note: {"line": Meta(ge=1), "quote": Line, "cwe": Meta(ge=1, le=9999), "note": Line},
    said.HuntNote: {"reason": Line},
    said.Hunt: {
        "answers": Meta(min_length=1, max_length=1000),
        "candidates": Meta(max_length=500),
        "hardening": Meta(max_length=50),
        "surfaces": Meta(max_length=100, description="Surfaces that no unit owns."),
    },
    said.Reopen: {"reason": Line},
    said.Critique: {
        "assessment": _line("What you compared, and what you conclude."),
        "missing": Meta(max_length=100),
        "reopen": Meta(max_length=100),
        "hunt_notes": Meta(max_length=50),
        "merge": Meta(max_length=50),
    },
    File: {"path": Meta(description="Relative path under /scratch.")},
    Reproduction: {
        "files": Meta(max_length=20, description="Written to a clean /scratch first."),
        "command": Meta(
            min_length=1, description="Run by sh in /target. The input is on stdin and in the file $INPUT."
        ),
        "ran_text": Meta(min_length=1, description="Output that shows that the target's code ran."),
        "failure_text": Meta(min_length=1, description="Output that shows that the boundary failed."),
        "writable_copy": Meta(description="Start in a writable copy of the target instead."),
    },
    said.Confirm: {
        **_CHECKS,
        **_CORRECTION,
        "observed_result": Line,
        "intended_behavior": Line,
        "conditions": Meta(max_length=20),
        "fix": _line("The smallest fix."),
        "code_changes": Meta(max_length=10),
        "regression_case": _line("A test that fails now and passes after the fix."),
    },
    said.Suspect: {
        **_CHECKS,
        **_CORRECTION,
        "blockers": Annotated[tuple[Line, ...], Meta(min_length=1, max_length=10)],
        "fix": Annotated[Line | None, Meta(description="The smallest fix, if the defect is real.")],
    },
    said.Reject: {
        **_CHECKS,
        "reason": Line,
        "ground": Annotated[Literal["does_not_happen", "harms_nobody", "trusted"], Meta(description="Required.")],
        "rests_on": Meta(max_length=10),
    },
    said.Uphold: _CHECKS,
    said.Validation: _OTHERS,
    said.Review: _OTHERS,
}


@functools.cache
def limited(shape: Any) -> Any:
    """The same shape, with the limits and descriptions of all that is in it. A subclass has those of its base."""
    origin, parts = get_origin(shape), get_args(shape)
    if origin is Annotated:
        return Annotated[limited(parts[0]), *parts[1:]]
    if origin is UnionType:
        return functools.reduce(operator.or_, map(limited, parts))
    if origin is tuple:
        return origin[tuple(map(limited, parts))]
    if not (isinstance(shape, type) and issubclass(shape, msgspec.Struct)):
        return shape
    given = next((FIELDS[each] for each in shape.__mro__ if each in FIELDS), {})
    fields = []
    for field in msgspec.structs.fields(shape):
        kind = given.get(field.name, field.type)
        kind = Annotated[field.type, kind] if isinstance(kind, Meta) else kind
        fields.append((field.name, limited(kind), field.default))
    return msgspec.defstruct(
        shape.__name__,
        fields,
        namespace={"__doc__": shape.__doc__},
        kw_only=True,
        forbid_unknown_fields=True,
        tag=shape.__struct_config__.tag,
        tag_field=shape.__struct_config__.tag_field,
    )


def decode_within_limits(text: str | bytes, shape: type[T]) -> T:
    msgspec.json.decode(text, type=limited(cast(Hashable, shape)))
    return msgspec.json.decode(text, type=shape)
