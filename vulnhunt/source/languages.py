"""The languages, and all that the survey and the analyst know of each. `languages.toml` lists them."""

import tomllib
from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple

import msgspec

from vulnhunt.source.imports import GoImports, Imports, Location, PythonImports, ScriptImports
from vulnhunt.source.lowering.common import Lowering
from vulnhunt.source.lowering.go import Go
from vulnhunt.source.lowering.javascript import JavaScript
from vulnhunt.source.lowering.python import Python
from vulnhunt.source.surveying import chained_entries, java_entries, php_entries, python_entries, ruby_entries
from vulnhunt.source.surveying.bindings import Bindings, GoBindings, PythonBindings, ScriptBindings
from vulnhunt.source.surveying.declarations import Declarations
from vulnhunt.source.surveying.outline import Grammar
from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import Entries
from vulnhunt.source.surveying.terms import Module


class FrontEnd(NamedTuple):
    """What it takes to follow names from file to file. No part has a default, so none is another language's."""

    lowering: type[Lowering]
    imports: type[Imports]
    bindings: type[Bindings]
    find_entry_points: Callable[[Project, Entries], None]


_FRONT_ENDS = {
    "python": FrontEnd(Python, PythonImports, PythonBindings, python_entries.find),
    "script": FrontEnd(JavaScript, ScriptImports, ScriptBindings, chained_entries.find_in_scripts),
    "go": FrontEnd(Go, GoImports, GoBindings, chained_entries.find_in_go),
}


class Routing(NamedTuple):
    """What it takes to find the entry points of a language that has no front end."""

    declarations: type[Declarations]
    find_entry_points: Callable[[dict[str, Module], Location, Entries], None]


ROUTINGS = {
    "java": Routing(java_entries.Java, java_entries.find),
    "php": Routing(php_entries.Php, php_entries.find),
    "ruby": Routing(ruby_entries.Ruby, ruby_entries.find),
}


class Language(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    code: str = ""  # the suffixes of its files of each purpose
    template: str = ""
    config: str = ""
    config_names: str = ""  # configuration files that are known by name
    interpreter: str = ""  # what a script's first line names
    grammar: Grammar | None = None
    around_code: str = ""  # matches what of a file the grammar knows nothing of, such as the page around PHP
    front_end_name: str = msgspec.field(default="", name="front_end")  # those that share one can import each other

    @property
    def front_end(self) -> FrontEnd:
        return _FRONT_ENDS[self.front_end_name]


LANGUAGES = msgspec.convert(
    tomllib.loads((files(__package__) / "languages.toml").read_text(encoding="utf-8")), dict[str, Language]
)
