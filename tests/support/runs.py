"""Valid `Run` values for tests of what is derived from one. All of them audit the same made-up notes service.

make_run()                      complete, with all three verdicts and every status that an ended run can have
make_run(units=2000, confirmed=50, hostile=True, model="builtin")    further keywords replace metadata
make_unfinished_run()           incomplete, with planned and in-progress units and an unvalidated candidate
make_refused_run()              ended at the gate
artifacts_of(run), source_of(run)    path -> bytes, of the run folder's artifacts and of the snapshot
"""

import hashlib
from itertools import cycle

import msgspec
from msgspec.structs import replace

from sandbox.interface import File, Limits, Receipt, Reproduction, Toolchain, Trace
from vulnhunt.formats import records
from vulnhunt.formats.run import (
    Alert,
    Anchor,
    Detail,
    Excerpt,
    FileCoverage,
    Hardening,
    Metadata,
    Run,
    SourceRef,
    Spending,
    Triage,
    Unvalidated,
    Usage,
)
from vulnhunt.formats.units import Check, Refs, Unit
from vulnhunt.method.contract import proof
from vulnhunt.method.target import classes

HOSTILE = (
    "<script>window.pwned=1</script><img src=x onerror='window.pwned=1'> [link](https://evil.example) "
    "![i](https://evil.example/i.png) www.evil.example a@evil.example `tick` ``` **bold** | cell | &amp; {{ 7*7 }} "
    "[red]rich[/red] \x1b[31m\x1b]8;;https://evil.example\x07 \u202e\r\n# heading\n```\n---\n</pre></style>end"
)
# As bad as a name can be and still be a PATH of the formats.
HOSTILE_FOLDER = "<img src=x onerror=alert(1)>[a](b) `c`|**d** &lt;\"'"

ATTACKS = (*classes.OF_ENTRY_POINTS, classes.CRYPTOGRAPHY, classes.OBVIOUS)
TOOLCHAIN = Toolchain(name="host", tools=(("python3", "3.11.2"),), packages=(("flask", "3.1.0"),))
SNAPSHOT = hashlib.sha256(b"snapshot").hexdigest()
NOUNS = ("notes", "users", "exports", "tags", "shares", "invoices", "uploads")
SEVERITIES = ("high", "critical", "medium", "low", "informational")
VIEW = """from flask import request

from notes.app import app, database


@app.get("/{noun}")
def show_{noun}():
    title = request.args["title"]
    query = f"SELECT body FROM {noun} WHERE public AND title = '{{title}}'"
    rows = database().execute(query).fetchall()
    return {{"rows": rows}}
"""


def sha256(content):
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def source_of(run):
    readable = (file.path for file in run.files if file.state != "skipped")
    return {path: _text(path).encode() for path in readable}


def artifacts_of(run):
    return {
        path: msgspec.json.encode(receipt)
        for detail in run.details
        for path, receipt in zip(detail.receipt_paths, detail.receipts, strict=True)
    }


def make_run(*, units=36, confirmed=2, leads=1, rejected=1, hostile=False, **metadata):
    """Each record has a surface to itself, so there are never fewer than six units a record."""
    tail = f" {HOSTILE}" if hostile else ""
    makers = [_confirmed] * confirmed + [_lead] * leads + [_rejected] * rejected
    count = max(units, len(makers) * len(ATTACKS))
    paths = [_path(number, hostile) for number in range(-(-count // len(ATTACKS)))]
    found = [make(number, paths[number], tail) for number, make in enumerate(makers)]
    statuses = cycle(["covered"] * 7 + ["deferred", "covered", "blocked", "out_of_scope", "deferred", "not_applicable"])
    ledger = []
    for index in range(count):
        number, attack = divmod(index, len(ATTACKS))
        detail = found[number][1] if attack == 0 and number < len(found) else None
        ledger.append(
            make_unit(paths[number], ATTACKS[attack], "candidate" if detail else next(statuses), detail, tail)
        )
    found.sort(key=lambda pair: pair[0].fingerprint)
    run = Run(
        metadata=_metadata(len(found), paths, tail),
        architecture=f"## Product and stack\n\nA Flask service that keeps notes in SQLite.{tail}\n\n"
        "## Principals and controls\n\nVisitors read public notes. Members sign in to read their own.",
        ledger=tuple(sorted(ledger, key=lambda unit: unit.coverage_id)),
        files=_files(paths, tail),
        findings=tuple(record for record, _ in found),
        details=tuple(detail for _, detail in found),
    )
    artifacts = tuple(sorted((path, sha256(content)) for path, content in artifacts_of(run).items()))
    return with_metadata(run, **{"artifacts": artifacts, **metadata})


def make_unfinished_run(**options):
    run = make_run(**options)
    path = run.ledger[0].starting_paths[0]
    tail = f" {HOSTILE}" if options.get("hostile") else ""
    left = Unvalidated(
        fingerprint="vh-unvalidated",
        title=f"A shared note can be edited by its reader{tail}",
        file=path,
        line=8,
        reason="validation_budget_exhausted",
    )
    more = (
        make_unit(path, classes.FEATURE_ABUSE, "planned"),
        make_unit(path, classes.CHAINS, "in_progress"),
        make_unit(path, classes.WILDCARD, "deferred", reason="budget_cannot_reserve_critics_and_validation"),
        replace(
            make_unit("notes/app.py", classes.ACCESS_CONTROL, "covered"),
            status="candidate",
            result_fingerprints=(left.fingerprint,),
            unresolved=(left.reason,),
        ),
    )
    run = replace(run, ledger=tuple(sorted((*run.ledger, *more), key=lambda unit: unit.coverage_id)))
    ending = {
        "run_status": "incomplete",
        "incomplete_reason": "validation_budget_exhausted",
        "unvalidated": (left,),
        "coverage_clean": False,
    }
    return with_metadata(run, **{key: options.get(key, value) for key, value in ending.items()})


def make_refused_run(**metadata):
    refusal = {
        "budget": 3,
        "run_status": "incomplete",
        "incomplete_reason": "budget_cannot_fund_reconnaissance_and_reserves",
        "incomplete_detail": "A budget of 3 is too small; the least that would run is 9.",
    }
    return with_metadata(Run(metadata=_identity("")), **{**refusal, **metadata})


def with_metadata(run, **changes):
    return replace(run, metadata=replace(run.metadata, **changes))


def with_detail(run, fingerprint, **changes):
    details = (replace(each, **changes) if each.fingerprint == fingerprint else each for each in run.details)
    return replace(run, details=tuple(details))


def make_unit(path, attack, status, detail=None, tail="", reason=None):
    noun = _noun(path)
    refs = Refs(f"{path}#show_{noun}", "unauthenticated-http", "notes", attack)
    checks = []
    if status in ("covered", "candidate", "blocked"):
        checks.append(_check("hunter-1", path, None, tail))
    if detail:
        checks += [_check(agent, path, None, tail) for agent in detail.verifiers]
        checks += [_check(detail.verifiers[0], path, artifact, tail) for artifact in detail.receipt_paths]
    reason = reason or {
        "deferred": "Unchanged since an earlier run covered it.",
        "blocked": f"The check is made by a proxy whose configuration is not in this repository.{tail}",
        "out_of_scope": "Outside the paths given with --scope.",
        "not_applicable": "This surface handles no file and no secret.",
    }.get(status)
    return Unit(
        coverage_id=refs.coverage_id,
        canonical_refs=refs,
        surface=f"GET /{noun} ({path}: show_{noun}){tail}",
        boundary="Anyone who can reach the service",
        subsystem="notes",
        attack_class=attack.partition("#")[2],
        starting_paths=(path,),
        ordinary_attack_class_block=attack,
        selected_companion_blocks=(),
        excluded_blocks=(),
        prior_status="none",
        attempts=(),
        wave=1,
        status=status,
        agent_id="hunter-1" if checks or status == "in_progress" else None,
        reviewed_paths=(path,) if checks else (),
        local_checks=tuple(checks),
        result_fingerprints=(detail.fingerprint,) if detail else (),
        unresolved=(reason,) if reason else (),
    )


def _check(agent, path, artifact, tail):
    return Check(
        agent_id=agent,
        reviewed_paths=(path,),
        invariant="A visitor's input changes only the value that is looked up.",
        method="local" if artifact else "source",
        result=f"Followed each argument of the request to where it is used.{tail}",
        artifact=artifact,
    )


def _path(number, hostile):
    round_, noun = divmod(number, len(NOUNS))
    folder = HOSTILE_FOLDER if hostile else "views"
    return f"notes/{folder}/{f'v{round_}/' if round_ else ''}{NOUNS[noun]}.py"


def _noun(path):
    return path.rpartition("/")[2].partition(".")[0]


def _text(path):
    text = VIEW.format(noun=_noun(path))
    return f"{text}# {' '.join(HOSTILE.splitlines())}\n" if HOSTILE_FOLDER in path else text


def _files(paths, tail):
    def readable(path, state, reason, lines_read=None):
        lines = _text(path).count("\n")
        read = lines if lines_read is None else lines_read
        return FileCoverage(
            path=path, state=state, reason=reason, sha256=sha256(_text(path)), lines=lines, lines_read=read
        )

    files = [
        *(readable(path, "read", "Every line was served.") for path in paths),
        readable("notes/app.py", "partly_read", "Only some lines were served.", 4),
        readable("scripts/backup.py", "not_read", "No agent asked for it.", 0),
        FileCoverage(path=".git/", state="skipped", reason="git's own data"),
        FileCoverage(path="static/logo.png", state="skipped", reason=f"binary{tail}"),
    ]
    return tuple(sorted(files, key=lambda file: file.path))


def _identity(tail):
    return Metadata(
        vulnhunt_version="0.1.0",
        run_id="notes-3f9a1c2e-run-1",
        repo=f"example.com/acme/notes{tail}",
        target="/srv/notes",
        source_ref=SourceRef(snapshot=SNAPSHOT, commit="9fceb02d0ae598e95dc970b74767f19372d61af8"),
        profile="standard",
        model="compatible:hunter-model",
        verifier_model="compatible:verifier-model",
        started_at="2026-03-02T10:00:00Z",
        ended_at="2026-03-02T10:07:41Z",
    )


def _metadata(found, paths, tail):
    identity = _identity(tail)
    agents = {"recon": 4, "hunter": len(paths), "critic": 2, "verifier": found, "reviewer": found}
    spending = tuple(
        Spending(
            role=role,
            model=identity.verifier_model if role in ("verifier", "reviewer") else identity.model,
            agents=count,
            failed=0,
            usage=Usage(
                requests=5 * count,
                input_tokens=41_300 * count,
                cached_tokens=22_000 * count,
                output_tokens=2_150 * count,
                cost_microusd=96_750 * count,
            ),
        )
        for role, count in agents.items()
        if count
    )
    return replace(
        identity,
        scope_paths=("notes",),
        budget=max(40, sum(agents.values())),
        agents_spent=sum(agents.values()),
        agents_planned=6 + len(paths),
        spending=spending,
        toolchain=TOOLCHAIN,
        run_status="complete",
        partial=True,
        partial_reasons=(f"The scope is limited to notes.{tail}",),
        notices=(f"An earlier ledger could not be read.{tail}",) if tail else (),
        waves=1,
        coverage_clean=True,
        critic_assessment=f"Every route in the outline has a unit, and each answer names the lines behind it.{tail}",
        hardening=(Hardening("notes/app.py", f"Responses carry no Content-Security-Policy header.{tail}"),),
    )


def _claim(number, path, title, tail):
    """The fields that every verdict has, and the record's detail."""
    fingerprint, symbol = f"vh-{sha256(str(number))[:16]}", f"show_{_noun(path)}"
    fields = {
        "fingerprint": fingerprint,
        "title": f"{title} in GET /{_noun(path)}{tail}",
        "description": f"The title argument is written into the text of a SQL query, so it can change the query.{tail}",
        "trace": (
            records.Step("entrypoint", path, 8, symbol, f"The title comes from the query string.{tail}"),
            records.Step("propagation", path, 9, symbol, "It is formatted into the query."),
            records.Step("sink", path, 10, symbol, "The query is executed."),
        ),
        "evidence": (records.Evidence(path, 9, f"The query is built with an f-string.{tail}"),),
    }
    lines = _text(path).split("\n")[:-1]
    detail = Detail(
        fingerprint=fingerprint,
        cwe=89,
        anchor=Anchor(
            file=path, line=9, symbol=symbol, family="sql", statement=sha256(lines[8]), ordinal=0, code=sha256(path)
        ),
        attacker=f"Any visitor, without signing in.{tail}",
        affected=f"Members, whose private notes are disclosed.{tail}",
        excerpts=tuple(
            Excerpt(file=path, line=line, first=line - 3, lines=tuple(lines[line - 4 : line + 3]))
            for line in (8, 9, 10)
        ),
        finders=("hunter-1",),
        verifiers=(f"verifier-{number + 1}", f"reviewer-{number + 1}"),
    )
    return fields, detail


def _confirmed(number, path, tail):
    fields, detail = _claim(number, path, "SQL injection", tail)
    level = SEVERITIES[number % len(SEVERITIES)]
    script = f"import sys\nfrom notes.testing import client\n\nprint(client.get('/{_noun(path)}', sys.stdin.read()))\n"
    reproduction = Reproduction(
        files=(File("probe.py", script + tail),),
        command="python3 /scratch/probe.py",
        benign_input="groceries",
        hostile_input=f"x' OR NOT public --{tail}",
        ran_text='"rows"',
        failure_text="dummy private note",
    )
    record = records.Confirmed(
        **fields,
        root_cause=f"The query is built with an f-string.{tail}",
        intended_behavior=f"A visitor sees public notes only.{tail}",
        conditions=(records.Condition("data_state", f"At least one private note exists.{tail}"),),
        execution=records.Execution(
            detail.attacker,
            (reproduction.hostile_input,),
            ("Write probe.py to /scratch.", f"Run {reproduction.command} with the payload on stdin.{tail}"),
            f"The response held a private note of another member.{tail}",
        ),
        remediation=records.Remediation(
            f"Pass the title as a bound parameter.{tail}",
            (records.CodeChange(path, f'database().execute("... AND title = ?", (title,)){tail}'),),
        ),
        severity=records.Severity(
            records.Score("high", f"One request, with no account.{tail}"),
            records.Score(level, "Private notes can be read."),
            level,
        ),
        confidence=records.Confidence("high", f"Observed in the sandbox.{tail}"),
    )
    trace = Trace(path, detail.anchor.line, "ran")
    receipts = tuple(_receipt(reproduction, trial, trace, tail) for trial in proof.trials(reproduction, [path]))
    return record, replace(
        detail,
        reproduction=reproduction,
        receipts=receipts,
        receipt_paths=tuple(f"agents/{detail.verifiers[0]}/artifacts/receipt-{each.trial}.json" for each in receipts),
        regression_case=f"A title that holds a quote returns no rows.{tail}",
    )


def _receipt(reproduction, trial, trace, tail):
    output = {
        proof.BENIGN: '{"rows": [["milk, eggs"]]}\n',
        proof.HOSTILE: f'{{"rows": [["dummy private note"]]}}\n{tail}',
        proof.EMPTIED: "404 Not Found\n",
    }[trial.name]
    return Receipt(
        trial=trial.name,
        command=reproduction.command,
        input_sha256=sha256(trial.input),
        file_sha256=tuple((file.path, sha256(file.content)) for file in reproduction.files),
        replaced=tuple(file.path for file in trial.replaced),
        snapshot=SNAPSHOT,
        toolchain=TOOLCHAIN,
        limits=Limits(),
        ending="exited",
        exit_status=0,
        output=output,
        truncated=False,
        ran_text_seen=reproduction.ran_text in output,
        failure_text_seen=reproduction.failure_text in output,
        trace=None if trial.replaced else trace,
    )


def _lead(number, path, tail):
    fields, detail = _claim(number, path, "Possible SQL injection", tail)
    record = records.NeedsValidation(
        **fields,
        claimed_root_cause=f"The query is built with an f-string.{tail}",
        blockers=(f"The route needs a PostgreSQL server, which the sandbox does not have.{tail}",),
        validation_plan=records.ValidationPlan(
            local=f"Start PostgreSQL with dummy rows, and request a title that holds a quote.{tail}",
            deployment="Check whether the gateway exposes this route.",
        ),
    )
    return record, detail


def _rejected(number, path, tail):
    fields, detail = _claim(number, path, "Disproved SQL injection", tail)
    reason = f"The route is registered only in tests.{tail}"
    return records.Rejected(**fields, claimed_root_cause="The query is built with an f-string.", reason=reason), detail


def make_hostile_run():
    """Hostile text wherever a target, a model, a scanner or an operator can put any."""
    run = make_unfinished_run(hostile=True)
    triage = Triage(state="accepted", reason=HOSTILE, author=HOSTILE, decided_at="2026-01-05T09:00:00Z")
    return with_metadata(
        replace(
            run,
            architecture=f"## {HOSTILE}\n\n{HOSTILE}",
            files=(*run.files, FileCoverage(path=f"z{HOSTILE}", state="skipped", reason=HOSTILE)),
            details=tuple(replace(detail, triage=triage, facts=(HOSTILE,)) for detail in run.details),
        ),
        target=HOSTILE,
        model=HOSTILE,
        diff=HOSTILE,
        scope_paths=(HOSTILE_FOLDER,),
        no_sandbox=HOSTILE,
        incomplete_detail=HOSTILE,
        prior_run_paths=(HOSTILE,),
        operator_facts=((HOSTILE, HOSTILE),),
        alerts=(Alert(tool=HOSTILE, rule=HOSTILE, file=HOSTILE, line=1, message=HOSTILE, outcome=HOSTILE),),
    )
