# mypy: ignore-errors
"""Fails if SQLite runs a statement in which the marker is SQL, and not part of a value, a name or a comment."""

import re
import sqlite3

INERT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|$)""", re.DOTALL)
SUBQUERY = "count(*) as vulnhunt from sqlite_master"


def watch(case, observer):
    def on_statement(statement):
        if "vulnhunt" in statement and observer.at_sink():
            observer.note([statement])
        if SUBQUERY in INERT.sub(" ", statement).lower() and observer.at_sink():
            observer.seen.append("the database ran the input's own query: " + " ".join(statement.split())[:400])

    connect = sqlite3.connect

    def traced_connect(*values, factory=sqlite3.Connection, **options):
        class Connection(factory):
            def set_trace_callback(self, callback):
                super().set_trace_callback(lambda text: (on_statement(text), callback and callback(text)))

        connection = connect(*values, factory=Connection, **options)
        connection.set_trace_callback(None)
        return connection

    sqlite3.connect = sqlite3.dbapi2.connect = traced_connect
    return lambda response: next(iter(observer.seen), None)
