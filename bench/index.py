"""Time for a page of the index with 1,000 repositories and 100,000 findings, and with a tenth: `python -m bench.index`.

The runs are made up, and go through the real writer. Only the store's answer is timed, since the socket and the command
add the same to both. Exits with 1 if a page takes more than 3 times as long.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from tests.simulation.fleet import story
from tests.support.postgres import Cluster
from tests.support.runs import make_run, with_metadata
from vulnhunt.audit.offloading import now
from vulnhunt.formats.run import Triage
from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, RepoQuery
from vulnhunt.method.index.rows import STATES
from vulnhunt.store import tables
from vulnhunt.store.databases import open_database
from vulnhunt.store.home import Home
from vulnhunt.store.rows import Status, Update
from vulnhunt.store.server import Server

FINDINGS_EACH, USERS, RATIO_MAX = 100, 10, 3


def fill(rows, repos):
    dice, made, admission = random.Random(1), make_run(confirmed=20, leads=80, rejected=0), story("r", []).admission
    for number in range(repos):
        run_id, key, user, at = f"run-{number}", f"repo-{number}", str(number % USERS), now(number * 28 / repos)
        run = with_metadata(made, run_id=run_id, repo=key, started_at=at, ended_at=at)
        run = replace(run, details=tuple(replace(each, cwe=dice.randint(1, 50)) for each in run.details))
        status = Status(run_id=run_id, repo=key, target=key, user=user, output_dir=f"{key}/run-1", started_at=at)
        rows.accept(
            replace(admission, metadata=run.metadata, user=user, repo_folder=key, idempotency_key=None),
            status,
            "bench",
            "day",
            None,
        )
        rows.commit([Update(status := replace(status, run_status="complete", phase="ended", ended_at=at))], "day")
        for each in dice.sample(run.details, 5):
            terms = {"code": each.anchor.code, "trace_code": each.anchor.trace_code, "decided_at": at}
            rows.decide(key, Triage(fingerprint=each.fingerprint, state="accepted", reason="r", author=user, **terms))
        rows.index.add(status, run, now())


def questions(index):
    """The pages, and what has to read more as the index grows."""

    def findings(audiences=None, repo=None, **asked):
        return lambda: index.findings(FindingQuery(**asked), audiences, repo and [index.named(repo, None)[0].repo_key])

    late = index.findings(FindingQuery(priority=("P1", "P2", "P3"), until=now(20)[:10]), None, None).next
    pages = {
        "findings": findings(),
        "findings, far down the list": findings(after=late),
        "findings of one user": findings(["3"]),
        "findings of one repository": findings(repo="repo-7", state=STATES),
        "findings of one CWE": findings(cwe=(22,)),
        "findings of three CWEs": findings(cwe=(22, 23, 24)),
        "findings that are new this week": findings(since=now(7)[:10]),
        "findings that are dismissed": findings(state=("accepted", "false-positive")),
        "findings with a common word": findings(text="e"),
        "decisions": lambda: index.decisions(DecisionQuery(), None, None),
        "repositories": lambda: index.repos(RepoQuery(), None, None, now()),
        "repositories that are stale": lambda: index.repos(RepoQuery(stale_days=7, limit=50), None, None, now()),
    }
    others = {
        "the overview (no page)": lambda: index.overview(OverviewQuery(), None, now()),
        "a word that nothing has (no page)": findings(text="nowhere"),
    }
    return pages, others


def fastest_ms(*asks):
    """The least of many, taken in turns, which other load disturbs least."""
    times = [[] for _ in asks]
    for _ in range(30):
        for ask, taken in zip(asks, times, strict=True):
            start = time.perf_counter()
            ask()
            taken.append(time.perf_counter() - start)
    return [min(each) * 1000 for each in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="start a server, in place of SQLite")
    with ExitStack() as stack:
        cluster = parser.parse_args().postgres and stack.enter_context(Cluster())
        asked = []
        for repos in 100, 1000:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            home = Home(root, Server(cluster.new_database(), None) if cluster else None)
            db, start = stack.enter_context(closing(open_database(home, to_write=True))), time.process_time()
            fill(rows := tables.Writer(db), repos)
            taken_ms = (time.process_time() - start) * 1000 / repos
            if cluster:
                db.run("ANALYZE")  # as autovacuum does within a minute
            overview = rows.index.overview(OverviewQuery(), None, now())
            assert overview.open.confirmed + overview.open.leads + overview.dismissed == repos * FINDINGS_EACH
            print(f"{repos:,} repositories, {repos * FINDINGS_EACH:,} findings: {taken_ms:.0f} ms of CPU to add a run")
            asked.append(questions(rows.index))
        (small, small_others), (large, large_others) = asked
        ratios = {}
        for name, ask in (large | large_others).items():
            ask_small = (small | small_others)[name]
            assert name not in large or len(ask().items) == len(ask_small().items) > 0, name
            tenth, whole = fastest_ms(ask_small, ask)
            ratios[name] = whole / tenth
            print(f"{name:36} {tenth:7.2f} ms {whole:7.2f} ms {ratios[name]:5.1f}x")
    return int(max(ratios[name] for name in large) > RATIO_MAX)


if __name__ == "__main__":
    sys.exit(main())
