"""`vulnhunt replay`."""

from pathlib import Path
from typing import Annotated

import anyio
import typer

from sandbox.interface import Prepare
from vulnhunt.cli import flags
from vulnhunt.cli.calling import call
from vulnhunt.cli.compare import print_result
from vulnhunt.cli.console import Exit, Json, err, out, print_json
from vulnhunt.cli.own_sandbox import own_broker, working_folder
from vulnhunt.cli.results import load
from vulnhunt.errors import InputError
from vulnhunt.formats.records import Confirmed
from vulnhunt.formats.run import Detail, Run
from vulnhunt.formats.terms import one_line
from vulnhunt.method.target.fingerprints import named_by
from vulnhunt.reports.foreign import read_earlier
from vulnhunt.reports.wording import count
from vulnhunt.service import config, places
from vulnhunt.service.interface import shared_snapshot
from vulnhunt.service.replays import Replayed, Replayer
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot

_HEADS = {"reproduces": "bold red", "could_not_run": "bold yellow", "fixed": "bold green"}
_PATIENCE_S = 600.0


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run id or a run folder.")],
    fingerprint: Annotated[str | None, typer.Argument(help="Only this finding. A unique prefix will do.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="TARGET", help="A folder or git URL, instead of the run's own snapshot.")
    ] = None,
    ref: flags.Ref = None,
    toolchain: flags.Toolchain = None,
    json: Json = False,
) -> None:
    """Run the reproductions of confirmed findings again, in the sandbox and with no model."""
    found, snapshot = call(load, run, read_earlier)
    findings = confirmed_in(found, fingerprint)
    if against is None and ref is not None:
        raise InputError("--ref names a commit of --against TARGET. Give both.")
    if against is None and findings and not (snapshot := snapshot or call(shared_snapshot, found.metadata.run_id)):
        raise InputError("The run's snapshot is not on this machine. Name the source with --against TARGET.")
    with working_folder() as working:
        if against is not None:
            folder = snapshot = working / "snapshot"
            anyio.run(lambda: take_snapshot(against, folder, ref=ref, exclude=(places.home().root,)))
        results = anyio.run(_replay, found, findings, snapshot, toolchain) if snapshot and findings else []
    if found.metadata.run_status != "complete":
        err.print(
            f"The run is incomplete ({found.metadata.incomplete_reason}), so it may lack findings.", style="yellow"
        )
    not_replayed = sum(record.verdict == "needs_validation" for record in found.findings) * (fingerprint is None)
    if json:
        print_json({"run_id": found.metadata.run_id, "results": results, "leads_not_replayed": not_replayed})
    else:
        _print(results, not_replayed)
    answers = {each.result for each in results}
    if against is None:
        raise typer.Exit(Exit.FOUND if answers - {"reproduces"} else Exit.OK)
    raise typer.Exit(Exit.FOUND if "reproduces" in answers else Exit.INCOMPLETE if answers - {"fixed"} else Exit.OK)


def confirmed_in(run: Run, fingerprint: str | None) -> list[tuple[Confirmed, Detail]]:
    if not run.metadata.vulnhunt_version:
        raise InputError("vulnhunt did not write this run, so it has no reproductions. Audit with it as --prior first.")
    pairs = {record.fingerprint: (record, detail) for record, detail in zip(run.findings, run.details, strict=True)}
    if fingerprint is not None:
        earlier = {each.fingerprint: each.recorded_in for each in run.metadata.earlier}
        key = named_by(fingerprint, pairs.keys() | earlier.keys(), f"the run {run.metadata.run_id}")
        if key not in pairs or not isinstance(pairs[key][0], Confirmed):
            advice = f" The run {earlier[key]} has an earlier record of it." if key in earlier else ""
            raise InputError(f"{key} is not confirmed in this run, so there is no reproduction to replay.{advice}")
        pairs = {key: pairs[key]}
    return [(record, detail) for record, detail in pairs.values() if isinstance(record, Confirmed)]


async def _replay(
    run: Run, findings: list[tuple[Confirmed, Detail]], snapshot: Path, toolchain: str | None
) -> list[Replayed]:
    source = await open_source(snapshot)
    then = run.metadata.toolchain
    async with own_broker(config.load().sandbox) as broker:
        chosen = await broker.ask(Prepare(target=str(source.root), toolchain=toolchain), timeout_s=_PATIENCE_S)
        other = f" (the run had {then.name}: see --toolchain)" if then and then.name != chosen.name else ""
        err.print(one_line(f"Replaying {count(len(findings), 'finding')} with the toolchain {chosen.name}{other}"))
        return await Replayer(run, source, broker, chosen).replay(findings)


def _print(results: list[Replayed], not_replayed: int) -> None:
    if not results:
        out.print("The run has no confirmed finding, so nothing was replayed.")
    for answer, style in _HEADS.items():
        if group := [each for each in results if each.result == answer]:
            out.print(f"\n{answer.replace('_', ' ')}: {len(group):,}", style=style)
            for each in group:
                print_result(each)
    if not_replayed:
        out.print(f"\nNot replayed, since a lead has no reproduction: {not_replayed:,}")
