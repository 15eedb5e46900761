"""How the arguments of a call come to its parameters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vulnhunt.analyst.flow.effects import Effects
from vulnhunt.analyst.flow.interpreter import Frame
from vulnhunt.analyst.flow.library import item
from vulnhunt.analyst.flow.members import definition_of
from vulnhunt.analyst.flow.values import (
    ANY,
    UNKNOWN,
    Arguments,
    Defined,
    Instance,
    Value,
    functions_in,
    join_all,
    literal,
)
from vulnhunt.source.imports import Package
from vulnhunt.source.lowering import tree

if TYPE_CHECKING:
    pass

_TELLING = ("<", "?[]", "request", "response", "context", "os.", "subprocess", "child_process", "eval", "exec")
BOUND = "<bound>"  # the field in which a function holds the arguments that were given to it beforehand


def spread(positional: list[Value], keywords: list[tuple[str, Value]], at: int, receiver: Value) -> Arguments:
    """With the items of a list that is spread in their places, if they are all known."""
    if not keywords:
        return Arguments(tuple(positional), (), receiver)
    starred = [value for name, value in keywords if name == "*"]
    if len(starred) == 1 and starred[0].shape == "list" and not (starred[0].taints or starred[0].field(ANY)):
        positional[at:at] = [value for _, value in starred[0].fields]
        keywords = [each for each in keywords if each[0] != "*"]
    options = [field for name, value in keywords if name == "**" for field in value.fields]
    keywords += [(key, value) for key, value in options if isinstance(key, str) and key != ANY]
    return Arguments(tuple(positional), tuple(keywords), receiver)


def passed_on(frame: Frame, method: str, arguments: Arguments) -> Arguments | None:
    """What a function is given by a method of its own that calls it: `f.call(this, x)`, `task.delay(x)`."""
    if method not in ("call", "apply", "delay", "apply_async", "enqueue", "send"):
        return None
    functions = [each for each in arguments.receiver.referents if isinstance(each, Defined)]
    if frame.module.family == "javascript" and method in ("call", "apply") and not arguments.receiver.fields:
        if any(isinstance(each, Instance | Package) for each in arguments.receiver.referents):
            return None
        rest = arguments.positional[1:]
        return Arguments(rest) if method == "call" else spread([], [("*", arguments.pick(1))], 0, UNKNOWN)
    if functions and definition_of(functions[0]).bases is None and method not in ("call", "apply"):
        return relayed(arguments, -1) if method != "apply_async" else relayed(_as_args(arguments), -1)
    return None


def _as_args(arguments: Arguments) -> Arguments:
    return Arguments((), (*arguments.keywords, *(("args", each) for each in arguments.positional[:1])))


def relayed(arguments: Arguments, position: int) -> Arguments:
    """What follows a function among the arguments of a call that runs it."""
    listed = tuple(value for _, value in arguments.pick("args").fields)
    named = tuple((str(key), value) for key, value in arguments.pick("kwargs").fields)
    return Arguments(listed or arguments.positional[position + 1 :], arguments.keywords + named)


def accepts(definition: tree.Definition, arguments: Arguments) -> bool:
    """Whether a function has a parameter for any of the input in a call."""
    names = [each.name for each in definition.parameters]
    if definition.bases is not None or arguments.receiver.tainted or any(name.startswith("*") for name in names):
        return True
    keywords = [each for each in arguments.keywords if each[0] in names or each[0].startswith("*")]
    return carries_input(Arguments(arguments.positional[: len(names)], tuple(keywords)))


def carries_input(arguments: Arguments) -> bool:
    for each in (arguments.receiver, *arguments.given):  # a generator here would cost 2% of the time
        if each.taints or each.tainted_inside or "request" in each.referents:
            return True
    return False


def gives_closure(arguments: Arguments) -> bool:
    """Whether it holds a function that sees the variables of one that is running, and thus perhaps input."""
    return any(each.scope.running for given in arguments.given for each in functions_in(given))


def widened(value: Value) -> Value:
    """Without its constants, so that more calls share one summary."""
    if _matters(value):
        return value.loose().holding(
            (key, each) for key, each in value.fields if _matters(each) or value.shape == "list"
        )
    return value if isinstance(value.constant, bool) else UNKNOWN


def anonymous(value: Value) -> Value:
    """Without the names of the library objects in it either, but for those that carry or judge input."""
    if value.taints or isinstance(value.constant, bool):
        return value
    kept = tuple(each for each in value.referents if not isinstance(each, str) or each.startswith(_TELLING))
    bare = Value(referents=kept, made_with=value.made_with if value.made_with[:1] == "<" else "", shape=value.shape)
    return widened(bare.holding((key, anonymous(each)) for key, each in value.fields))


def _matters(value: Value) -> bool:
    return value.tainted or bool(value.referents) or any(_matters(each) for _, each in value.fields)


def bound(definition: tree.Definition, arguments: Arguments) -> dict[str, Value]:
    variables = {definition.receiver: arguments.receiver} if definition.receiver else {}
    positional, keywords = list(arguments.positional), dict(arguments.keywords)
    starred = [keywords.pop(name) for name in ("*", "**") if name in keywords]
    for parameter in definition.parameters:
        name = parameter.name
        if name.startswith("**"):
            rest = [*keywords.items(), *(field for each in starred for field in each.fields)]
            value = Value(join_all(starred).taints, shape="mapping").holding(rest)
        elif name.startswith("*"):
            value, positional = Value(join_all(starred).taints, shape="list").holding(enumerate(positional)), []
        elif positional:
            value = positional.pop(0)
        elif name in keywords:
            value = keywords.pop(name)
        elif starred:
            value = join_all(item(each, name, Effects()) for each in starred).loose()
        else:
            value = literal(parameter.default.value) if isinstance(parameter.default, tree.Literal) else UNKNOWN
        variables[name.lstrip("*")] = value
    return variables
