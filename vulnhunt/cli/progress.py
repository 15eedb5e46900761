"""Live progress on stderr: each run's news as it comes, under a line that says where things stand."""

from collections.abc import Sequence

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from vulnhunt.cli.console import err
from vulnhunt.formats.terms import visible
from vulnhunt.store.rows import Status

_NEWS_CHARS_MAX = 400


class Progress(Live):
    def __init__(self, *, many: bool) -> None:
        self._spinner = Spinner("dots", Text("taking the snapshot"))
        self._many = many
        super().__init__(self._spinner, console=err, transient=True, refresh_per_second=8, redirect_stdout=False)

    def say(self, status: Status | None, text: str) -> None:
        name = f"{status.repo.rstrip('/').rpartition('/')[2]}: " if status and self._many else ""
        err.print(visible(f"{name}{text}"[:_NEWS_CHARS_MAX]), style="dim")

    def show(self, statuses: Sequence[Status]) -> None:
        running = [each for each in statuses if each.run_status == "in_progress"]
        doing = visible(statuses[0].waiting or statuses[0].phase.replace("_", " "))

        def total(field: str) -> float:
            return float(sum(getattr(each, field) for each in statuses))

        parts = [
            f"{len(running)} of {len(statuses)} audits to go" if self._many else doing,
            f"{total('units_examined'):.0f} of {total('units'):.0f} units",
            f"{total('agents_spent'):.0f} agents",
            *([f"${total('cost_usd'):.2f}"] if total("cost_usd") else []),
            f"{total('confirmed'):.0f} confirmed, {total('leads'):.0f} leads, {total('candidates_open'):.0f} to check",
        ]
        self._spinner.update(text=Text(" · ".join(parts)))
