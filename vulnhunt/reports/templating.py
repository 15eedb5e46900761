"""What the templates of every format share."""

from collections.abc import Callable

import jinja2

from vulnhunt.formats.terms import some
from vulnhunt.reports import coverage, entries, wording


def environment(*, autoescape: bool, finalize: Callable[[object], object]) -> jinja2.Environment:
    """`finalize` sees every value that a template writes, so that none can be forgotten."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=autoescape,
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters.update(
        alike=entries.alike,
        counted=wording.count,
        cost=wording.cost,
        ending=wording.ending,
        output=wording.output,
        number="{:,}".format,
        percent=wording.percent,
        plain=wording.plain,
        some=some,
        traced=wording.traced,
    )
    templates.globals.update(
        LEADS=wording.LEADS,
        ONE_RUN=wording.ONE_RUN,
        READ=wording.READ,
        OUTCOMES=coverage.OUTCOMES,
        TRIALS=wording.TRIALS,
    )
    return templates
