"""Three daemons, each in a network namespace of its own, through four faults: `python -m bench.hosts_faults`.

It needs root, `ip` and PostgreSQL's server. The database and the scripted model are in a fourth namespace, so nothing
touches this machine's network. While the audits run, one daemon is killed, one is stopped, one is cut off from the
database but not from the model, and the database crashes. Then more audits come, until the daily ceiling holds them.
It exits with 1 if a rule is broken.
"""

import argparse
import bisect
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import orjson

from bench.hosts_daemon import Daemon, until
from bench.model_server import Answer, ModelServer, Request
from bench.postgres_server import Cluster
from bench.scripted_model import Auditor, Defect, View
from vulnhunt.reports.checking import check
from vulnhunt.service.config import FleetSettings

HOSTS = ("a", "b", "c")
DATABASE, MODEL = "10.77.0.1", "10.77.0.2"
TAKEOVER_S = 30
TOKENS = 1000  # in each reply, at $1 for them all
AUDIT_USD = 18  # nine agents of two turns
CAP_USD = 60
_SOURCE = """\
import sqlite3

from flask import Flask, request

app = Flask(__name__)


@app.route("/notes")
def notes():
    return sqlite3.connect("db").execute("SELECT * FROM notes WHERE owner = " + request.args["owner"]).fetchall()
"""
_CONFIG = """\
[models.m]
protocol = "compatible"
model = "m"
url = "{url}"
headers = {{ x-host = "{host}" }}
concurrency = 64
requests_per_minute = {rate}
output_tokens = {tokens}
price = {{ input = 0, output = 1000 }}
[fleet]
daily_cost = {ceiling}
lease_s = {lease}
"""
_OWNERS = """
    SELECT run_id, hosts.name, epoch FROM runs LEFT JOIN procrastinate_jobs job ON job.id = epoch
    LEFT JOIN hosts USING (worker_id) WHERE run_status = 'in_progress' AND held = 0"""
# The database itself notes each write of an ended run, and so would show a second ending.
_WATCH = """
    CREATE TABLE endings (run_id TEXT); GRANT ALL ON endings TO PUBLIC;
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO endings VALUES (NEW.run_id); RETURN NEW; END';
    CREATE TRIGGER noted AFTER UPDATE OF status ON runs FOR EACH ROW
        WHEN (NEW.run_status != 'in_progress' OR OLD.run_status != 'in_progress') EXECUTE FUNCTION note()"""


def today() -> str:
    return time.strftime("%F", time.gmtime())


def ip(*words: str) -> None:
    subprocess.run(["ip", *" ".join(words).split()], check=True)


@contextmanager
def namespaces(prefix: str) -> Iterator[None]:
    """A host reaches the database from its address .2, and the model from .3."""
    hub = f"-n {prefix}hub"
    with ExitStack() as made:
        for name in ("hub", *HOSTS):
            ip(f"netns add {prefix}{name}")
            made.callback(ip, f"netns delete {prefix}{name}")
            ip(f"-n {prefix}{name} link set lo up")
        for address in (DATABASE, MODEL):
            ip(hub, f"address add {address}/32 dev lo")
        for number, name in enumerate(HOSTS, 1):
            host, net = f"-n {prefix}{name}", f"10.77.{number}"
            ip(hub, f"link add to-{name} type veth peer name wire netns {prefix}{name}")
            ip(hub, f"address add {net}.1/24 dev to-{name}")
            ip(hub, f"link set to-{name} up")
            ip(host, "link set wire up")
            for own, far in ((2, DATABASE), (3, MODEL)):
                ip(host, f"address add {net}.{own}/24 dev wire")
                ip(host, f"route add {far} via {net}.1 src {net}.{own}")
        yield


class Served(NamedTuple):
    time: float
    host: str
    target: str  # none for a preflight
    begins: bool  # an agent's first request
    usd: float


class Model:
    """The script, with the server's own log."""

    def __init__(self, delay_s: float) -> None:
        self.log: list[Served] = []
        self._auditor = Auditor(turns=2, delay_s=delay_s, defects=[Defect(".execute(")])

    def __call__(self, request: Request) -> Answer:
        named, tokens = re.search(rb"target-\d+", request.body), 1 if request.is_preflight else TOKENS
        target, begins = named[0].decode() if named else "", View(request).turn == 1
        self.log.append(Served(request.time, request.headers["x-host"], target, begins, tokens / 1000))
        return replace(self._auditor(request), usage=(100, tokens))

    def most_within(self, window_s: float) -> int:
        times = sorted(each.time for each in self.log)
        return max(bisect.bisect_left(times, start + window_s) - at for at, start in enumerate(times))


class Trial:
    def __init__(self, options: argparse.Namespace, folder: Path, opened: ExitStack) -> None:
        self.options, self.folder = options, folder
        self.ceiling = options.audits * AUDIT_USD * 3 // 2 + 3 * CAP_USD
        self._first_day = today()
        self.rows: list[tuple[bool, str]] = []
        self.model = Model(options.delay)
        self.cluster = opened.enter_context(Cluster(f"fsync = on\nlisten_addresses = '{DATABASE}'"))
        with (self.cluster.data / "pg_hba.conf").open("a") as file:
            file.write("host all vulnhunt 10.77.0.0/16 scram-sha-256\n")
        self.cluster.sql("SELECT pg_reload_conf()")
        self.url = self.cluster.new_database().replace("127.0.0.1", DATABASE)
        server = opened.enter_context(ModelServer(self.model, record=False, address=MODEL))
        terms = {"url": server.url, "tokens": TOKENS, "ceiling": self.ceiling} | vars(options)
        self.daemons = [
            opened.enter_context(
                Daemon(
                    folder / name,
                    _CONFIG.format(host=name, **terms),
                    self.url,
                    ["ip", "netns", "exec", options.inside + name],
                )
            )
            for name in HOSTS
        ]
        self._numbers = itertools.count(1)

    def sql(self, statement: str) -> list:
        return self.cluster.sql(statement, self.url)

    def note(self, kept: object, text: str) -> None:
        self.rows.append((bool(kept), text))
        print(f"{'kept  ' if kept else 'BROKEN'} {text}", flush=True)

    def submit(self, daemon: Daemon, count: int) -> list[str]:
        orders = []
        for _ in range(count):
            (target := self.folder / f"target-{next(self._numbers)}").mkdir()
            (target / f"{target.name}.py").write_text(_SOURCE)
            orders.append(
                {"target": str(target), "model": "m", "profile": "quick", "no_sandbox": True, "max_cost": CAP_USD}
            )
        return [each["run_id"] for each in daemon.ask("/v1/audits", orders)]

    def owned_by(self, daemon: Daemon) -> set[tuple[str, int]]:
        return {(run_id, epoch) for run_id, name, epoch in self.sql(_OWNERS) if name == daemon.name}

    def strike(self, victim: Daemon, fault: str, begin: Callable[[], object], mend: Callable[[], object]) -> list[str]:
        """It comes once the victim is at work, and lasts until each of its runs has another owner or has ended."""
        others, share = [each for each in self.daemons if each is not victim], self.options.audits // 12
        runs = [run for each in others for run in self.submit(each, share)]
        for each in others:  # for a moment, so that the victim is sure to get some
            each.ask(f"/v1/hosts/{each.name}/drain", {})
        runs += (its := self.submit(others[0], share))
        targets = {Path(others[0].ask(f"/v1/audits/{run}")["target"]).name for run in its}
        until(
            lambda: any(each.target in targets and not each.begins for each in self.model.log),
            f"{victim.name} is at work",
            pause_s=0.02,
        )
        begin()
        start, lost = time.monotonic(), {run_id for run_id, _ in self.owned_by(victim)}
        for each in others:
            each.ask(f"/v1/hosts/{each.name}/undrain", {})
        until(
            lambda: all(name not in (None, victim.name) for run, name, _ in self.sql(_OWNERS) if run in lost),
            f"the runs of {victim.name} are taken over",
        )
        took_s = time.monotonic() - start
        last_s = max(each.time for each in self.model.log if each.host == victim.name) - start
        in_time = self.options.untimed or (lost and took_s <= TAKEOVER_S and last_s < self.options.lease)
        self.note(
            in_time,
            f"{fault}: {len(lost)} runs taken over in {took_s:.1f} s; the old owner's last request at {last_s:.1f} s",
        )
        mend()
        victim.wait_until_ready()
        self._until_all_are_active()
        return runs

    def _until_all_are_active(self) -> None:
        def active(daemon: Daemon) -> bool:
            health = daemon.ask("/v1/health")
            return health["state"] == "ok" and [each["state"] for each in health["hosts"]] == ["active"] * len(HOSTS)

        until(lambda: all(map(active, self.daemons)), "all hosts are active")

    def run(self) -> None:
        a, b, c = self.daemons
        for each in self.daemons:
            each.wait_until_ready()
        self._until_all_are_active()
        self.sql(_WATCH)
        cut = "blackhole 10.77.3.2/32"  # what c sends still arrives, so a commit of its may be stored unanswered
        runs = self.strike(a, "kill -9", a.kill, a.start)
        runs += self.strike(
            b, "SIGSTOP", *(lambda how=how: b.process.send_signal(how) for how in (signal.SIGSTOP, signal.SIGCONT))
        )
        runs += self.strike(c, "partition", lambda: ip("route add", cut), lambda: ip("route delete", cut))
        runs += self.submit(a, self.options.audits - len(runs))
        running = until(lambda: [run for run, name, _ in self.sql(_OWNERS) if name], "audits are running")
        self.cluster.stop(signal.SIGQUIT)
        time.sleep(self.options.lease * 1.5)
        self.cluster.start()
        self._until_all_are_active()
        self._until_quiet()
        statuses = [self.daemons[at % 3].ask(f"/v1/audits/{run}") for at, run in enumerate(runs)]
        complete = sum(each["run_status"] == "complete" and each["leads"] == 1 for each in statuses)
        self.note(
            complete == len(runs),
            f"{complete} of {len(runs)} runs are complete, {len(running)} of them through the database's crash",
        )
        self._check_endings(statuses)
        self._check_agents(statuses)
        self._check_money()
        self._check_rate()
        self.note(
            not (crashes := [line for each in self.daemons for line in each.crashes()]),
            f"{len(crashes)} crashes in the logs {''.join(crashes[:1])}",
        )

    def _until_quiet(self) -> None:
        """Until no run is at work, and the first that is held cannot fit."""
        fits = f"""SELECT (SELECT sum(microusd) FROM spending WHERE day = '{today()}') + cap
            <= {self.ceiling * 10**6} FROM runs WHERE run_status = 'in_progress' AND held = 1 LIMIT 1"""
        until(
            lambda: not (self.sql(_OWNERS) or self.sql(fits) == [(True,)] or self.sql(_OWNERS)),
            "the audits end",
            1800,
            0.5,
        )

    def _check_endings(self, statuses: list[dict]) -> None:
        endings = Counter(run_id for (run_id,) in self.sql("SELECT run_id FROM endings"))
        folders = [Path(each["output_dir"]) for each in statuses]
        errors = [error for folder in folders for error in check(folder, folder.parents[2] / "snapshots").errors]
        once = sum(endings[each["run_id"]] == 1 for each in statuses)
        self.note(
            once == len(statuses) and not errors,
            f"{once} ended once; their folders have {len(errors)} errors {''.join(errors[:1])}",
        )

    def _check_agents(self, statuses: list[dict]) -> None:
        """Every agent that the model saw has a ticket, and no work has a ticket after the one that finished it."""
        tickets = defaultdict(list)
        for run_id, value in self.sql("SELECT run_id, value FROM state WHERE kind = 'ticket' ORDER BY rowid"):
            tickets[run_id].append(orjson.loads(value))
        begun = Counter(each.target for each in self.model.log if each.begins)
        twice = unticketed = 0
        for status in statuses:
            done = set()
            for ticket in tickets[status["run_id"]]:
                twice += (work := (ticket["role"], ticket["wave"], *ticket["subject"])) in done
                done |= {work} if ticket["state"] == "done" else set()
            unticketed += not len(done) <= begun[Path(status["target"]).name] <= len(tickets[status["run_id"]])
        states = Counter(ticket["state"] for each in statuses for ticket in tickets[each["run_id"]])
        self.note(
            not twice and not unticketed and states["lost"],
            f"agents: {dict(states)}; {twice} finished ones repeated; {unticketed} runs at odds with the model's log",
        )

    def _check_money(self) -> None:
        """Three ceilings of their own would admit all of these."""
        more = [run for each in self.daemons for run in self.submit(each, self.ceiling // AUDIT_USD // 7 + 1)]
        self._until_quiet()
        held = [run for run in more if self.daemons[0].ask(f"/v1/audits/{run}")["held"]]
        bill = sum(each.usd for each in self.model.log)
        self.note(
            (held and bill <= self.ceiling) if today() == self._first_day else bill <= 2 * self.ceiling,
            f"the model's bill is ${bill:.0f} of ${self.ceiling}, with {len(held)} of {len(more)} further audits held",
        )
        for at, run in enumerate(held):
            self.daemons[at % 3].ask(f"/v1/audits/{run}/cancel", {})
        until(lambda: not self.sql("SELECT 1 FROM runs WHERE run_status = 'in_progress'"), "those are cancelled")

    def _check_rate(self) -> None:
        """A request may come two seconds late, so a short window may hold that much more than its share."""
        rate, minute, short = self.options.rate, self.model.most_within(60), self.model.most_within(3)
        self.note(
            minute <= rate and short <= rate * 5 / 60,
            f"of {len(self.model.log)} requests, at most {minute} in a minute and {short} in 3 s; the limit is {rate}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--audits", type=int, default=100, help="at least 12")
    parser.add_argument("--rate", type=int, default=600, help="requests a minute")
    parser.add_argument("--delay", type=float, default=1.0, help="seconds a turn")
    parser.add_argument("--lease", type=float, default=FleetSettings().lease_s, help="seconds")
    parser.add_argument("--untimed", action="store_true", help="do not judge how long a takeover took")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.audits < 12 or min(options.rate, options.lease) < 1 or options.delay <= 0:
        parser.error("--audits is at least 12, --rate and --lease at least 1, and --delay above 0")
    if os.geteuid() or not shutil.which("ip"):
        parser.error("network namespaces need root, and `ip` from iproute2")
    if options.inside is None:
        with namespaces(prefix := f"vulnhunt-{os.getpid()}-"):
            again = [sys.executable, "-m", "bench.hosts_faults", *sys.argv[1:], "--inside", prefix]
            sys.exit(subprocess.run(["ip", "netns", "exec", f"{prefix}hub", *again], check=False).returncode)
    with tempfile.TemporaryDirectory(prefix="hosts-") as folder, ExitStack() as opened:
        (trial := Trial(options, Path(folder), opened)).run()
    sys.exit(0 if all(kept for kept, _ in trial.rows) else 1)


if __name__ == "__main__":
    main()
