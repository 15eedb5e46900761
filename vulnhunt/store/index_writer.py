"""Writing the index of findings. A transaction holds the lock of each repository that it changes."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.json import encode
from msgspec.structs import asdict

from vulnhunt.formats.run import Run, Triage
from vulnhunt.method.grouping import grouped
from vulnhunt.method.index import events
from vulnhunt.method.index.repository import Followed, Repository, counted_in
from vulnhunt.method.index.rows import GRADES, Decided, Repo, decided_of
from vulnhunt.store import deliveries
from vulnhunt.store.home import run_number
from vulnhunt.store.index_interface import Delivery, repo_of
from vulnhunt.store.index_reader import Reader
from vulnhunt.store.index_tables import ADD_TO_DAY, NAME_MAX, READ, UNINDEXED, UNREADABLE, audience_of, place_of
from vulnhunt.store.rows import Status
from vulnhunt.store.sql import Database

LISTS_MAX = 20  # of one user

_MOVE = f"INSERT INTO index_days (audience, day, confirmed, leads, microusd) VALUES (?, ?, ?, ?, ?) {ADD_TO_DAY}"
_OLDER_LISTS = f"""
    DELETE FROM listed WHERE "user" = ? AND list NOT IN (
        SELECT list FROM listed WHERE "user" = ? GROUP BY list ORDER BY max(at) DESC LIMIT {LISTS_MAX - 1})"""
_UNREADABLE = f"SELECT count(*) FROM runs WHERE repo_folder = ? AND indexed = {UNREADABLE} AND ended_at >= ?"
_UNLISTED = "DELETE FROM index_repos WHERE runs = 0 AND repo_key NOT IN (SELECT repo_key FROM listed)"


class Writer(Reader):
    def __init__(
        self, db: Database, stored: Callable[[str], Mapping[str, Triage]], store: Callable[[str, Triage], None]
    ) -> None:
        """`stored` and `store` are for the decisions themselves, which are no part of the index."""
        super().__init__(db)
        self._stored, self._store = stored, store

    def add(self, status: Status, run: Run | None, now: str) -> None:
        db, key = self._db, self.key_of(status.run_id)
        with db.writing():
            repository = self._open(key, repo_of(status.repo, key, status.target, status.user))
            ((was,),) = db.rows("SELECT indexed FROM runs WHERE run_id = ?", status.run_id)
            if was >= (mark := READ if run else UNREADABLE):
                return
            db.run("UPDATE runs SET indexed = ? WHERE run_id = ?", mark, status.run_id)
            repo, decisions, cost_usd = repository.followed, self._stored(key), 0 if was else status.cost_usd
            if run:
                repository.add(run, run_number(status.output_dir), status.cost_usd, decisions)
                counted = counted_in(run)
                dismissed = sum(bool(each.dismissed_by) for each in counted)
                self._put("index_runs", [{"run_id": status.run_id, "dismissed": dismissed, "counted": encode(counted)}])
                self._put_decisions(repo, repository.untracked(run, decisions))
            whole = repository.followed.last_whole
            ((unreadable,),) = db.rows(_UNREADABLE, key, whole.started_at if whole else "")
            repository.count(more_runs=int(not was), more_cost_usd=cost_usd, unreadable=unreadable)
            if not db.rows(f"SELECT 1 FROM runs WHERE {UNINDEXED} AND repo_folder = ? LIMIT 1", key):
                repository.decide(decisions, now)
            at = status.ended_at or now
            ending = events.of_ending(repo.repo, status.run_id, at, status.incomplete_reason, status.max_cost_usd)
            deliveries.add(db, [*repository.events(status.run_id, at), *ending], now)
            cost = (audience_of(repo), at[:10], 0, 0, round(cost_usd * 1e6))
            self._move([*self._save(repository), cost])

    def decide(self, decided: Sequence[Decided], keys: Iterable[str], now: str) -> tuple[Decided, ...]:
        by_key = grouped((each.repo_key, each) for each in decided)
        standing, moves = {each.id: each for each in decided}, []
        with self._db.writing():
            for key in sorted({*by_key, *keys}):
                repository = self._open(key)
                for each in by_key[key]:
                    self._store(key, each.triage)
                if not repository.followed.runs:  # its folders were put there without their runs
                    continue
                repository.decide(self._stored(key), now)
                for each in by_key[key]:
                    if (tracked := repository.tracked.get(each.triage.fingerprint)) and tracked.finding.triage:
                        standing[each.id] = decided_of(tracked.finding, tracked.finding.triage)
                self._put_decisions(repository.followed, [standing[each.id] for each in by_key[key]])
                if not by_key[key]:  # nobody decided it, so someone should hear of it
                    deliveries.add(self._db, repository.events(None, now), now)
                moves += self._save(repository)
            self._move(moves)
        return tuple(standing.values())

    def list_targets(self, user: str, name: str, repos: Sequence[Repo], now: str) -> None:
        db, by_key = self._db, {each.repo_key: each for each in repos}
        with db.writing():
            db.lock("lists")
            db.run('DELETE FROM listed WHERE "user" = ? AND list = ?', user, name[-NAME_MAX:])
            db.run(_OLDER_LISTS, user, user)
            rows = [(user, name[-NAME_MAX:], key, now, each.refused) for key, each in by_key.items()]
            db.many('INSERT INTO listed ("user", list, repo_key, at, refused) VALUES (?, ?, ?, ?, ?)', rows)
            self._put(
                "index_repos",
                [_repo_row(Repository(Followed(**asdict(each)), ())) for each in by_key.values()],
                replace=False,
            )
            db.run(_UNLISTED)

    def name_hooks(self, names: Sequence[str], now: str, forget_before: str) -> None:
        deliveries.name_hooks(self._db, names, now, forget_before)

    def announce(self, event: events.Event, now: str) -> None:
        deliveries.add(self._db, [event], now)

    def move_delivery(self, delivery: Delivery, to: str | None) -> bool:
        return deliveries.move(self._db, delivery, to)

    def _open(self, key: str, otherwise: Repo | None = None) -> Repository:
        self._db.lock(f"index {key}")
        stored = self._db.decoded(Followed, "SELECT value FROM index_repos WHERE repo_key = ? AND runs > 0", key)
        repo = otherwise or Repo(repo="", repo_key=key, target="", user="")
        return Repository(stored[0] if stored else Followed(**asdict(repo)), self.tracked(None, key=key))

    def _save(self, repository: Repository) -> list[tuple[str, str, int, int, int]]:
        """Gives its moves."""
        repo, changed = repository.followed, repository.changed
        own = {"repo_key": repo.repo_key, "audience": audience_of(repo)}
        self._put("index_repos", [_repo_row(repository)])
        rows = [
            {"id": each.id, **own, "place": place_of(each), "state": each.state, "cwe": each.cwe}
            | {"words": f"{each.title}\n{each.file}".casefold(), "value": encode(new)}
            for _, new in changed
            for each in [new.finding]
        ]
        self._put("index_findings", rows)
        self._put_decisions(repo, [decided_of(new.finding, said) for _, new in changed if (said := new.finding.triage)])
        gone = [(old.id,) for old, new in changed if old and old.triage and not new.finding.triage]
        self._db.many("DELETE FROM index_decisions WHERE id = ?", gone)
        moves = repository.moves.items()
        return [
            (audience_of(repo), day, by * confirmed, by * (not confirmed), 0) for (day, confirmed), by in moves if by
        ]

    def _move(self, moves: Iterable[tuple[str, str, int, int, int]]) -> None:
        """Last and in order, since the writers of other repositories wait for the same rows."""
        self._db.many(_MOVE, sorted(moves))

    def _put_decisions(self, repo: Repo, decided: Iterable[Decided]) -> None:
        rows = [
            {"id": each.id, "repo_key": repo.repo_key, "audience": audience_of(repo), "place": place_of(each)}
            | {"state": each.triage.state, "author": each.triage.author, "value": encode(each)}
            for each in decided
        ]
        self._put("index_decisions", rows)

    def _put(self, table: str, rows: Sequence[Mapping[str, object]], *, replace: bool = True) -> None:
        """The first column is the key."""
        if rows:
            key, *others = rows[0]
            action = f"UPDATE SET {', '.join(f'{each} = excluded.{each}' for each in others)}" if replace else "NOTHING"
            query = f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES ({', '.join('?' * len(rows[0]))})"
            self._db.many(f"{query} ON CONFLICT ({key}) DO {action}", [tuple(row.values()) for row in rows])


def _repo_row(repository: Repository) -> dict[str, object]:
    repo = repository.followed
    whole = repo.last_whole
    return {
        "repo_key": repo.repo_key,
        "audience": audience_of(repo),
        "place": place_of(repo),
        "repo": repo.repo[:NAME_MAX],
        "name": repo.repo.rstrip("/").rpartition("/")[2][:NAME_MAX],
        "target": repo.target[:NAME_MAX],
        "runs": repo.runs,
        "unreadable": repo.runs_unreadable,
        "whole_at": whole.started_at if whole else "",
        "has_gaps": int(bool(whole and whole.has_gaps)),
        "expires": repository.expires,
        "dismissed": repo.dismissed,
        "closed": repo.closed,
        **{grade: getattr(repo.open, grade) for grade in GRADES},
        "value": encode(repo),
    }
