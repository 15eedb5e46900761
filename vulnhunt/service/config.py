"""The operator's configuration: one TOML file, all of it optional."""

import codecs
import math
import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec
import platformdirs
from msgspec import Meta, Struct, inspect

from sandbox.settings import Settings
from vulnhunt.agents.limits import AgentLimits
from vulnhunt.errors import InputError, suggestion
from vulnhunt.formats.run import Profile
from vulnhunt.models.interface import Model
from vulnhunt.source.access import read_bytes

FORMAT_VERSION = 1
BYTES_MAX = 4 << 20

Count: TypeAlias = Annotated[int, Meta(ge=1, le=1_000_000)]
Dollars: TypeAlias = Annotated[float, Meta(gt=0, le=1_000_000)]
Days: TypeAlias = Annotated[float, Meta(ge=0, le=36_500)]
Word: TypeAlias = Annotated[str, Meta(min_length=1, max_length=500)]
Id: TypeAlias = Annotated[int, Meta(ge=0)]
People: TypeAlias = tuple[Word | Id, ...]  # "name", uid, "@group" or "@gid"


class TargetSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `[targets."IDENTITY"]` table."""

    facts: Annotated[dict[str, Annotated[str, Meta(min_length=1, max_length=1000)]], Meta(max_length=50)] = {}
    shared_by: People = ()  # who have its earlier runs and triage decisions in common


class Access(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Who may use the daemon, and for what. Its own user always may, and is an operator."""

    users: People = ()
    operators: People = ()
    roots: tuple[Path, ...] | None = None  # by default, whatever the client can read
    git_hosts: tuple[Word, ...] | None = None  # by default, any for the daemon's own user and none for others
    toolchains: tuple[Word, ...] = ()  # besides the default; operators may name any
    socket_group: Word | Id | None = None


class FleetSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    audits_at_once: Count | None = None
    large_audits_at_once: Count = 8
    agents_at_once: Count | None = None
    queued_max: Count = 5000
    daily_cost: Dollars | None = None
    free_bytes_min: Annotated[int, Meta(ge=0)] = 256 << 20
    drain_s: Annotated[float, Meta(ge=0, le=86_400)] = 60.0
    request_s: Annotated[float, Meta(gt=0, le=3600)] = 10.0


class Retention(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Counted from a run's ending. Run folders are never removed."""

    snapshot_days: Days = 7
    transcript_days: Days = 30


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    default_model: str = msgspec.field(default="builtin", name="model")
    verifier_model: str | None = None
    profile: Profile = "standard"
    budget: Count | None = None
    max_cost: Dollars | None = None
    waves: Annotated[int, Meta(ge=1, le=100)] = 5
    class_files: tuple[Path, ...] = ()
    models: dict[str, Model] = {}
    targets: dict[str, TargetSettings] = {}
    agents: AgentLimits = AgentLimits()
    sandbox: Settings = Settings()
    access: Access = Access()
    fleet: FleetSettings = FleetSettings()
    retention: Retention = Retention()


def path() -> Path | None:
    """The file in use, if there is one."""
    if named := os.environ.get("VULNHUNT_CONFIG"):
        return Path(named).expanduser()
    usual = (platformdirs.user_config_path("vulnhunt") / "config.toml", Path("/etc/vulnhunt/config.toml"))
    return next((each for each in usual if os.path.exists(each)), None)


def load() -> Config:
    if (file := path()) is None:
        return Config()
    try:
        document = _parse(read_text(file, "the configuration", BYTES_MAX))
        if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
            raise ValueError(f"its format_version {version} needs a newer vulnhunt")
        _check_keys(document, inspect.type_info(Config), "")
        return msgspec.convert(document, Config, dec_hook=lambda _, name: file.parent / Path(name).expanduser())
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"In the configuration {file}: {error}") from None


def _parse(text: str) -> dict[str, object]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line is not quoted, since someone may have put a key in it.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].partition("#")[0] if place else ""
        if odd := next((each for each in line if each == "`" or not each.isascii()), None):
            name = unicodedata.name(odd, f"U+{ord(odd):04X}").lower()
            raise ValueError(f"{error}. That line holds a {name}, as text pasted from a document may.") from None
        raise


def read_text(file: Path, what: str, bytes_max: int) -> str:
    """A file that a person wrote, in whichever Unicode encoding their editor chose."""
    content = read_bytes(file, what, bytes_max)
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {what} {file} is not UTF-8. Save the file as UTF-8.") from None


def _check_keys(value: object, expected: inspect.Type, where: str) -> None:
    """msgspec refuses unknown keys too, but cannot name the nearest known one."""
    match value, expected:
        case float(), _ if not math.isfinite(value):
            raise ValueError(f"{where.rstrip('.')} must be a finite number")
        case str(), inspect.IntType() | inspect.FloatType() if not where.startswith(("access.", "targets.")):
            raise ValueError(f"{where.rstrip('.')} must be a number, with no quotes or unit")
        case str(), inspect.VarTupleType():
            raise ValueError(f'{where.rstrip(".")} must be a list, as in ["..."]')
        case _, inspect.UnionType(types=types):
            for each in types:
                _check_keys(value, each, where)
        case dict(), inspect.DictType(value_type=inner):
            for key, each in value.items():
                _check_keys(each, inner, f"{where}{key}.")
        case dict(), inspect.StructType(fields=fields):
            known = {field.encode_name: field.type for field in fields}
            for key, each in value.items():
                if key not in known:
                    raise ValueError(f"unknown key {where + key!r}.{suggestion(key, known)}")
                _check_keys(each, known[key], f"{where}{key}.")
