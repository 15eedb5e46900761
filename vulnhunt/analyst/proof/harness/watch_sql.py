# mypy: ignore-errors
"""Fails if the database runs a statement in which the marker is SQL, and not part of a value, a name or a comment."""

import re

INERT = re.compile(
    r"""\b[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|$)"""
    r"|\$([A-Za-z_]\w*|)\$.*?\$\1\$",
    re.DOTALL,
)
SUBQUERY = re.compile(r"count\(\*\) as vulnhunt from (sqlite_master|pg_class)")


def watch(case, observer):
    def effect(response):
        sent = observer.seen("sent")
        for kind, statement, at_sink in observer.notes:
            if kind != "sql" or not SUBQUERY.search(INERT.sub(" ", statement).lower()):
                continue
            if at_sink or any(statement in each for each in sent):
                return "the database ran the input's own query: " + " ".join(statement.split())[:400]
        return None

    return effect
