"""report.html: one file that loads nothing, and whose policy lets only its own style and script apply."""

import base64
import functools
import hashlib
from importlib import resources

import jinja2
from markupsafe import Markup

from vulnhunt.formats.run import Run
from vulnhunt.reports.digest import Digest
from vulnhunt.reports.maps import file_tree, grids
from vulnhunt.reports.templating import environment
from vulnhunt.reports.wording import many_lines


def render_html(run: Run) -> str:
    report = Digest(run)
    return _template().render(report=report, grids=grids(run.ledger, report), tree=file_tree(run.files))


@functools.cache
def _template() -> jinja2.Template:
    folder = resources.files(__package__) / "templates"
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    policy = (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    assets = {"style": Markup(style), "script": Markup(script), "policy": Markup(policy)}
    return environment(autoescape=True, finalize=readable).get_template("page.html.jinja", globals=assets)


def _source(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


def readable(value: object) -> object:
    # Escaping stops markup, but not characters that reorder or hide the text around them.
    return many_lines(value) if type(value) is str else value
