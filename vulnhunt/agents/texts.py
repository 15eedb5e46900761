"""The packaged prompts. Templates are ours; whatever fills them is inserted as text and never evaluated."""

import tomllib
from pathlib import Path

import jinja2
import msgspec

from vulnhunt.formats.terms import one_line, visible
from vulnhunt.method.contract.trust import in_words
from vulnhunt.method.target.survey import Range

_FOLDER = Path(__file__).with_name("prompts")
_PHRASES: dict[str, dict[str, str]] = tomllib.loads((_FOLDER / "phrases.toml").read_text(encoding="utf-8"))


def span(lines: Range) -> str:
    return f"{visible(lines.path)}:{lines.first}-{lines.last}"


def _quoted(text: str) -> str:
    return "\n".join(f"> {line}".rstrip() for line in text.splitlines())


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(span=span, line=one_line, path=visible, quoted=_quoted, json=_json, trust=in_words)


def render(name: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{name}.md").render(values).strip()


def phrase(table: str, key: str) -> str:
    return _PHRASES[table][key].strip()
