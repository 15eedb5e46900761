"""What each page asks the service, and the one form."""

import functools
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from importlib import resources
from typing import TypeVar
from urllib.parse import parse_qsl, urlencode

import jinja2
import msgspec
from aiohttp import web

from vulnhunt.errors import InputError
from vulnhunt.method.grouping import grouped
from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, RepoQuery
from vulnhunt.method.index.rows import GRADES, STATES
from vulnhunt.reports.entries import Entry
from vulnhunt.reports.html import readable
from vulnhunt.reports.templating import environment
from vulnhunt.service.access import user_name
from vulnhunt.service.interface import Service
from vulnhunt.service.protocol import Decisions, NotFound

T = TypeVar("T")
_ROWS = 8  # of each list on the overview
_ASSETS = {"page.css": "vulnhunt.reports", "ui.css": "vulnhunt.ui", "ui.js": "vulnhunt.ui"}


class Pages:
    def __init__(self, service: Service, source: str, root: str) -> None:
        self._service, self._source, self._root = service, source, root

    async def answer(self, request: web.BaseRequest) -> web.Response:
        asked = {name: value for name, value in request.query.items() if value}
        match request.method, request.path.split("/")[2:]:
            case "GET", [""]:
                return await self._overview()
            case "GET", ["findings"]:
                found = await self._service.findings(_read(_by_grade(asked), FindingQuery))
                overview = await self._service.overview(OverviewQuery(days=1))
                return self.page("findings", found=found, asked=asked, overview=overview)
            case "GET", ["findings", name] if name.isalnum():
                whole = await self._service.finding(name)
                entry = Entry("", whole.record, whole.detail, {}) if whole.record and whole.detail else None
                return self.page("finding", whole=whole, entry=entry)
            case "GET", ["repos"]:
                found_repos = await self._service.repos(_read(asked.items(), RepoQuery))
                return self.page("repos", found=found_repos, asked=asked, stale_days=OverviewQuery().stale_days)
            case "GET", ["decisions"]:
                return self.page(
                    "decisions", found=await self._service.decisions(_read(asked.items(), DecisionQuery)), asked=asked
                )
            case "POST", ["decisions"]:
                return await self._decide(request)
            case "GET", [name] if name in _ASSETS:
                text = (resources.files(_ASSETS[name]) / "templates" / name).read_text("utf-8")
                return web.Response(text=text, content_type="text/css" if name.endswith("css") else "text/javascript")
        raise NotFound("There is no such page.")

    def page(self, name: str, status: int = 200, **facts: object) -> web.Response:
        template = _templates().get_template(f"{name}.html.jinja")
        text = template.render(facts, root=self._root, source=self._source, page=name)
        return web.Response(
            body=text.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8"
        )

    async def _overview(self) -> web.Response:
        service, overview = self._service, await self._service.overview(OverviewQuery())
        week = (datetime.now(UTC) - timedelta(days=7)).date()
        return self.page(
            "overview",
            overview=overview,
            week=week,
            health=await service.health(),
            running=await service.runs(run_status="in_progress", limit=_ROWS),
            new=await service.findings(FindingQuery(since=week, limit=_ROWS)),
            stale=await service.repos(RepoQuery(stale_days=overview.stale_days, limit=_ROWS)),
        )

    async def _decide(self, request: web.BaseRequest) -> web.Response:
        try:
            fields = parse_qsl((await request.read()).decode(errors="replace"))
        except web.HTTPRequestEntityTooLarge:
            raise InputError("The form is too long. A reason may have 4,000 characters.") from None
        back = dict(fields).get("back", "")
        if "ids" not in dict(fields):
            raise InputError("No finding was selected, so nothing was decided.")
        await self._service.decide_all(_read(((name, value) for name, value in fields if name != "back"), Decisions))
        back = back if back.isascii() and back.isprintable() and back.startswith("findings") else "findings"
        return web.Response(status=303, headers={"Location": f"{self._root}/{back}"})


def _by_grade(asked: dict[str, str]) -> Iterable[tuple[str, str]]:
    """The form has one field for a finding's severity and a lead's priority."""
    for name, value in asked.items():
        if name != "grade":
            yield name, value
        else:
            is_lead = value.startswith("P")
            grades: list[str] = [
                each for each in GRADES if each.startswith("P") == is_lead and value in (each, "P", "confirmed")
            ]
            yield from (("priority" if is_lead else "severity", each) for each in grades or [value])


def _read(fields: Iterable[tuple[str, str]], kind: type[T]) -> T:
    lists = {each.name for each in msgspec.structs.fields(kind) if each.default == ()}  # type: ignore[arg-type]
    given = {name: values if name in lists else values[-1] for name, values in grouped(fields).items()}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"The request is not valid: {str(error)[:300]}.") from None


def _days_since(moment: str) -> int:
    return (datetime.now(UTC).date() - datetime.fromisoformat(moment).date()).days


@functools.cache
def _templates() -> jinja2.Environment:
    templates = environment(autoescape=True, finalize=readable)
    templates.loader = jinja2.ChoiceLoader([jinja2.PackageLoader(each) for each in ("vulnhunt.ui", "vulnhunt.reports")])
    templates.filters.update(days_since=_days_since, query=urlencode, usd="${:,.2f}".format, user_name=user_name)
    templates.globals.update(GRADES=GRADES, STATES=STATES)
    return templates
