"""Questions to the index of findings."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import date, timedelta
from typing import Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, Page, RepoQuery
from vulnhunt.method.index.repository import Counted
from vulnhunt.method.index.results import Tracked
from vulnhunt.method.index.rows import GRADES, Counts, Day, Decided, Finding, Overview, Repo, State
from vulnhunt.store import deliveries
from vulnhunt.store.index_interface import Audiences, Delivery, Keys, Unindexed
from vulnhunt.store.index_tables import NAME_MAX, UNINDEXED, UNREADABLE, place_at, place_of
from vulnhunt.store.sql import Database

Row = TypeVar("Row", Finding, Repo, Decided)

_LAST = "~"  # sorts after every digit and letter


class _Shown(Struct):
    """Of a `Tracked`."""

    finding: Finding


class _Where:
    def __init__(self, audiences: Audiences = None) -> None:
        self._tests = ["TRUE"]
        self.values: list[object] = []
        self.among("audience", audiences)

    def __str__(self) -> str:
        return " AND ".join(self._tests)

    def test(self, test: str, value: object) -> Self:
        """None leaves it out."""
        if value is not None:
            self._tests.append(test)
            self.values += [value] * test.count("?")
        return self

    def among(self, column: str, values: Collection[object] | None) -> Self:
        if values is not None:
            self._tests.append(f"{column} IN ({', '.join('?' * len(values))})" if values else "FALSE")
            self.values += values
        return self


def _page(rows: Sequence[Row], limit: int) -> Page[Row]:
    return Page(tuple(rows[:limit]), place_of(rows[limit - 1]) if len(rows) > limit else None)


def _before(now: str, days: int) -> str:
    return f"{date.fromisoformat(now[:10]) - timedelta(days)}{now[10:]}"


class Reader:
    def __init__(self, db: Database) -> None:
        self._db = db

    def unindexed(self, run_id: str | None = None) -> list[Unindexed]:
        where = _Where().test("run_id = ?", run_id)
        query = (
            f"SELECT run_id, repo_folder, ended_at FROM runs WHERE {UNINDEXED} AND {where} ORDER BY ended_at, number"
        )
        return [Unindexed(*row) for row in self._db.rows(query, *where.values)]

    def unreadable(self) -> list[str]:
        query = "SELECT run_id FROM runs WHERE indexed = ? ORDER BY ended_at, number"
        return [run_id for (run_id,) in self._db.rows(query, UNREADABLE)]

    def expired(self, now: str) -> list[str]:
        return [key for (key,) in self._db.rows("SELECT repo_key FROM index_repos WHERE expires < ?", now[:10])]

    def due(self, hook: str, now: str) -> Delivery | None:
        return deliveries.due(self._db, hook, now)

    def owed(self) -> dict[str, int]:
        return deliveries.owed(self._db)

    def key_of(self, run_id: str) -> str:
        return str(self._db.rows("SELECT repo_folder FROM runs WHERE run_id = ?", run_id)[0][0])

    def counted(self, run_ids: Collection[str]) -> list[tuple[str, str, tuple[Counted, ...]]]:
        where = _Where().among("run_id", run_ids)
        source = f"""FROM index_runs JOIN runs USING (run_id) WHERE {where}
            AND (dismissed > 0 OR EXISTS (SELECT 1 FROM triage WHERE triage.repo_folder = runs.repo_folder))"""
        query = "SELECT counted FROM index_runs WHERE run_id = ?"
        return [
            (run_id, key, self._db.decoded(tuple[Counted, ...], query, run_id)[0])
            for run_id, key in self._db.rows(f"SELECT run_id, repo_folder {source}", *where.values)
        ]

    def named(self, name: str, audiences: Audiences) -> list[Repo]:
        where = _Where(audiences).test("(repo_key = ? OR repo = ? OR name = ? OR target = ?)", name[:NAME_MAX])
        return list(self._db.decoded(Repo, f"SELECT value FROM index_repos WHERE {where}", *where.values))

    def tracked(
        self, audiences: Audiences, *, ids: Collection[str] | None = None, key: str | None = None
    ) -> list[Tracked]:
        where = _Where(audiences).among("id", ids).test("repo_key = ?", key)
        found = self._db.decoded(Tracked, f"SELECT value FROM index_findings WHERE {where}", *where.values)
        return sorted(found, key=lambda each: place_of(each.finding))

    def findings(self, asked: FindingQuery, audiences: Audiences, keys: Keys) -> Page[Finding]:
        """One range of an index for each grade and state, so that neither filter has to pass over rows."""
        found: list[Finding] = []
        wanted = {*asked.severity, *asked.priority} or set(GRADES)
        words = asked.text and asked.text.casefold().translate({ord(each): f"!{each}" for each in "!%_"})
        for grade in (each for each in GRADES if each in wanted):
            first = max(place_at(grade, str(asked.until or "")), asked.after or "")
            last = place_at(grade, str(asked.since or "")) + _LAST
            room = asked.limit + 1 - len(found)
            alike: list[_Shown] = []
            for state in set(asked.state) or {"open"} if room > 0 and first < last else ():
                # Each of `keys` is known to be visible, and without the audience the better index is chosen.
                where = _Where(audiences if keys is None else None).among("repo_key", keys)
                where.among("cwe", asked.cwe or None).test("words LIKE ? ESCAPE '!'", words and f"%{words}%")
                where.test("state = ?", state).test("place > ?", first).test("place < ?", last)
                query = f"SELECT value FROM index_findings WHERE {where} ORDER BY place LIMIT ?"
                alike += self._db.decoded(_Shown, query, *where.values, room)
            found += sorted((each.finding for each in alike), key=place_of)
        return _page(found, asked.limit)

    def decisions(self, asked: DecisionQuery, audiences: Audiences, keys: Keys) -> Page[Decided]:
        where = _Where(audiences).among("repo_key", keys).among("state", set(asked.state) or None)
        where.test("author = ?", asked.author).test("place > ?", asked.after)
        query = f"SELECT value FROM index_decisions WHERE {where} ORDER BY place LIMIT ?"
        return _page(self._db.decoded(Decided, query, *where.values, asked.limit + 1), asked.limit)

    def repos(self, asked: RepoQuery, audiences: Audiences, keys: Keys, now: str) -> Page[Repo]:
        where = _Where(audiences).among("repo_key", keys).test("place > ?", asked.after)
        where.test("whole_at <= ?", None if asked.stale_days is None else _before(now, asked.stale_days))
        query = f"SELECT value FROM index_repos WHERE {where} ORDER BY place LIMIT ?"
        repos = list(self._db.decoded(Repo, query, *where.values, asked.limit + 1))
        shown = [each.repo_key for each in repos]
        where = _Where().among("repo_folder", shown)
        query = (
            f"SELECT repo_folder, sum(CASE WHEN ended_at >= ? THEN cost ELSE 0 END) FROM runs WHERE {where} GROUP BY 1"
        )
        costs = dict(self._db.rows(query, _before(now, 29)[:10], *shown))
        where = _Where().among("repo_key", shown)
        refused = dict(self._db.rows(f"SELECT repo_key, refused FROM listed WHERE {where} ORDER BY at", *shown))
        repos = [
            replace(
                each, cost_30_days_usd=int(costs.get(each.repo_key, 0)) / 1e6, refused=refused.get(each.repo_key, "")
            )
            for each in repos
        ]
        return _page(repos, asked.limit)

    def overview(self, asked: OverviewQuery, audiences: Audiences, now: str) -> Overview:
        terms = {name: name for name in (*GRADES, "dismissed", "closed")} | {
            "repos": "1",
            "runs_unreadable": "unreadable",
            "with_gaps": "has_gaps",
            "never_audited": "CASE WHEN whole_at = '' THEN 1 ELSE 0 END",
            "stale": "CASE WHEN whole_at != '' AND whole_at <= ? THEN 1 ELSE 0 END",
        }
        where = _Where(audiences)
        query = (
            f"SELECT {', '.join(f'coalesce(sum({each}), 0)' for each in terms.values())} FROM index_repos WHERE {where}"
        )
        (row,) = self._db.rows(query, _before(now, asked.stale_days), *where.values)
        sums = dict(zip(terms, map(int, row), strict=True))
        counts = Counts(**{grade: sums.pop(grade) for grade in GRADES})
        where = _Where().among('"user"', audiences)
        shared = _Where().among("'/' || repo_folder", audiences)
        query = f"SELECT count(*) FROM runs WHERE {UNINDEXED} AND ({where} OR {shared})"
        return Overview(
            open=counts,
            opened_7_days=self._changed("open", _before(now, 7)[:10], audiences),
            fixed_7_days=self._changed("fixed", _before(now, 7)[:10], audiences),
            stale_days=asked.stale_days,
            runs_not_indexed=self._db.rows(query, *where.values, *shared.values)[0][0],
            days=tuple(self._days(asked.days, counts, audiences, now))[::-1],
            **sums,
        )

    def _changed(self, state: State, since: str, audiences: Audiences) -> int:
        where = _Where(audiences).test("state = ?", state)
        query = f"SELECT count(*) FROM index_findings WHERE {where} AND place > ? AND place < ?"
        ranges = ((place_at(grade), place_at(grade, since) + _LAST) for grade in GRADES)
        return sum(self._db.rows(query, *where.values, *each)[0][0] for each in ranges)

    def _days(self, count: int, counts: Counts, audiences: Audiences, now: str) -> Iterable[Day]:
        """From today backwards, undoing each day's changes."""
        days = [_before(now, back)[:10] for back in range(count)]
        where = _Where(audiences).test("day >= ?", days[-1])
        query = f"SELECT day, sum(confirmed), sum(leads), sum(microusd) FROM index_days WHERE {where} GROUP BY day"
        moved = Counter[tuple[str, int]]()
        for day, *amounts in self._db.rows(query, *where.values):
            moved.update({(min(day, days[0]), column): int(each) for column, each in enumerate(amounts)})
        confirmed, leads = counts.confirmed, counts.leads
        for day in days:
            yield Day(day=day, confirmed=confirmed, leads=leads, cost_usd=moved[day, 2] / 1e6)
            confirmed, leads = confirmed - moved[day, 0], leads - moved[day, 1]
