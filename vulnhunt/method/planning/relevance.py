"""Which entry points show a sign of an attack class, and so get a unit of their own for it.

The others share one. A sign is a guess from words, so it never decides whether lines are examined for a class.
"""

from functools import cached_property

from vulnhunt.method.grouping import grouped
from vulnhunt.method.target import classes
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import EntryPoint, Sign, Survey

SIGN_OF: dict[str, Sign] = {classes.INJECTION: "input", classes.RESOURCES: "resources", classes.BUSINESS_LOGIC: "state"}
_READING = {"GET", "HEAD", "OPTIONS"}


class Relevance:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def is_likely(self, entry: EntryPoint, attack_class: str) -> bool:
        """In doubt, it is."""
        if (sign := SIGN_OF.get(attack_class)) is None or not self._linked.touches(entry.range):
            return True
        if entry.kind != "http" or (sign == "state" and not _READING.issuperset(entry.methods)):
            return True
        return self._showing[sign].touches(entry.range)

    @cached_property
    def _linked(self) -> Lines:
        return Lines(each.range for each in self._survey.uses)

    @cached_property
    def _showing(self) -> dict[Sign, Lines]:
        """The code that shows each sign, or uses code that does, at any depth."""
        uses = self._survey.uses
        users = grouped((used, index) for index, each in enumerate(uses) for used in each.uses)
        # A method depends on its class, whose lines hold all the other methods too.
        outer = {
            used
            for each in uses
            for used in each.uses
            if uses[used].range != each.range and uses[used].range.holds(each.range.path, each.range.first)
        }
        showing = {}
        for sign in SIGN_OF.values():
            own = Lines(lines for kind, lines in self._survey.signs if kind == sign)
            found = {index for index, each in enumerate(uses) if index not in outer and own.touches(each.range)}
            pending = list(found)
            while pending:
                pending += (new := set(users.get(pending.pop(), ())) - found)
                found |= new
            showing[sign] = Lines((*own.ranges(), *(uses[index].range for index in found - outer)))
        return showing
