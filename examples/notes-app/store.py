"""Notes and access tokens. A note is private to its owner unless it is marked public."""

import secrets
import sqlite3

SORT_COLUMNS = {"id": "id DESC", "owner": "owner", "text": "text"}

db = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
db.executescript("""
    CREATE TABLE tokens (token TEXT PRIMARY KEY, user TEXT NOT NULL);
    CREATE TABLE notes (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, text TEXT NOT NULL, public INTEGER NOT NULL);
    INSERT INTO notes (owner, text, public) VALUES
        ('admin', 'The office is closed on Friday.', 1),
        ('admin', 'Draft of the salary review.', 0);
""")


def issue_token(user):
    token = secrets.token_urlsafe(32)
    db.execute("INSERT INTO tokens VALUES (?, ?)", (token, user))
    return token


def user_for(token):
    row = db.execute("SELECT user FROM tokens WHERE token = ?", (token,)).fetchone()
    return row[0] if row else None


def search_public(words):
    statement = f"SELECT id, owner, text FROM notes WHERE public = 1 AND text LIKE '%{words}%'"
    return db.execute(statement).fetchall()


def recent_public(sort, limit):
    order = SORT_COLUMNS.get(sort, "id DESC")
    statement = f"SELECT id, owner, text FROM notes WHERE public = 1 ORDER BY {order} LIMIT {int(limit)}"
    return db.execute(statement).fetchall()


def notes_of(user):
    return db.execute("SELECT id, text, public FROM notes WHERE owner = ?", (user,)).fetchall()


def add_note(user, text, public):
    return db.execute("INSERT INTO notes (owner, text, public) VALUES (?, ?, ?)", (user, text, public)).lastrowid


def delete_note(note_id):
    return db.execute("DELETE FROM notes WHERE id = ?", (note_id,)).rowcount
