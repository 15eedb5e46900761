"""Runs as a table, under a few lines on the daemon."""

from collections.abc import Iterator, Sequence

from rich.table import Column, Table
from rich.text import Text

from vulnhunt.formats.terms import visible
from vulnhunt.service.protocol import Health
from vulnhunt.store.rows import Status

_REASONS_MAX = 5
_SILENT_S = 5


def state_of(status: Status) -> Text:
    if status.run_status != "in_progress":
        cancelled = status.incomplete_reason == "cancelled"
        return Text("cancelled" if cancelled else status.run_status, "red" if status.incomplete_reason else "green")
    if status.waiting:
        return Text("held" if status.held else "queued" if status.waiting == "queued" else "waiting", "yellow")
    short = {"accepted": "starting", "reconnaissance": "recon", "final_critic": "critic"}
    return Text(short.get(status.phase, status.phase), "cyan")


def runs_table(statuses: Sequence[Status], width: int) -> Table:
    """Counts are left out before a plan exists, where a zero would read as a result."""
    priced, users = any(each.cost_usd for each in statuses), len({each.user for each in statuses}) > 1
    dismissed = any(each.dismissed for each in statuses)
    numbers = ["Units", "Agents", *["Cost"] * priced, "Confirmed", "Leads", *["Dismissed"] * dismissed]
    hosts = any(each.host for each in statuses)
    heads = ["Run", *["User"] * users, *["Host"] * hosts, "Repository", "State", *numbers]
    rows = []
    for each in statuses:
        cells: list[str | Text] = [each.run_id, *[each.user] * users, *[Text(visible(each.host or "-"))] * hosts]
        cells += [Text(visible(each.repo.rstrip("/").rpartition("/")[2])), state_of(each)]
        cells.append(f"{each.units_examined}/{each.units}" if each.units else "-")
        cells.append(f"{each.agents_spent}" + ("" if each.budget is None else f"/{each.budget}"))
        cells += [f"${each.cost_usd:.2f}"] * priced
        cells += [str(count) if each.units_examined or count else "-" for count in (each.confirmed, each.leads)]
        rows.append(cells + [str(each.dismissed)] * dismissed)
    widths = {head: max(len(head), *(len(row[index]) for row in rows)) for index, head in enumerate(heads)}
    spare = width - sum(widths.values()) - len(heads) + 1
    widths["Repository"] = max(8, widths["Repository"] + min(0, spare))  # only the name gives way
    columns = (Column(h, justify="right" if h in numbers else "left", no_wrap=True, width=widths[h]) for h in heads)
    table = Table(*columns, box=None, pad_edge=False, padding=(0, 2 if spare >= len(heads) else 1, 0, 0))
    for row in rows:
        table.add_row(*row)
    return table


def reasons(statuses: Sequence[Status]) -> Iterator[Text]:
    """Why runs wait, and why they ended incomplete."""
    why = [f"waiting: {each.waiting}" for each in statuses if each.waiting not in ("", "queued")]
    ended = (each.incomplete_reason for each in statuses)
    why += [f"incomplete: {reason}" for reason in ended if reason not in (None, "cancelled")]
    for reason in list(dict.fromkeys(why))[:_REASONS_MAX]:
        yield Text(visible(f"{why.count(reason)} {reason}"), "yellow")


def health_lines(health: Health | None) -> Iterator[Text]:
    if health is None:
        yield Text("No daemon answers. This is what is stored.", "dim")
        return
    ceiling = health.ceiling
    parts = [f"{health.running} running", f"{health.queued} queued", *[f"{health.held} held"] * bool(health.held)]
    today = f"today ${ceiling.spent_usd:.2f} spent"
    if ceiling.limit_usd is not None:
        parts.append(f"{today} and ${ceiling.set_aside_usd:.2f} set aside of ${ceiling.limit_usd:.2f}")
    elif ceiling.spent_usd:
        parts.append(today)
    yield Text.assemble(("All hosts: " if health.hosts else "Daemon: ", "bold"), ", ".join(parts))
    if health.state != "ok":
        yield Text(visible(health.detail or "It is stopping. Its runs go on at the next start."), "red")
    for host in health.hosts:
        said = [host.state, f"{host.running} running", f"version {host.version}"]
        said += [f"silent for {host.silent_s:.0f} s"] * (host.silent_s >= _SILENT_S) + [host.detail] * bool(host.detail)
        is_well = host.state == "active" and host.silent_s < _SILENT_S and not host.detail
        yield Text(visible(f"  {host.name}: {', '.join(said)}"), "" if is_well else "yellow")
    for model in health.models:
        if model.paused:
            yield Text(visible(f"{model.model} is paused, {model.paused}"), "yellow")
