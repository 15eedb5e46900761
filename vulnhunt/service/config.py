"""The operator's configuration: one TOML file, all of it optional."""

import os
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import msgspec
import platformdirs
from msgspec import Meta, Struct

from sandbox.settings import Settings
from vulnhunt.agents.limits import AgentLimits
from vulnhunt.formats.project import Facts
from vulnhunt.formats.run import Profile
from vulnhunt.method.index.events import KINDS, Kind
from vulnhunt.method.index.rows import GRADES, Grade
from vulnhunt.models.interface import Model
from vulnhunt.service.typed_files import from_toml, read_text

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

    facts: Facts = {}
    project: Word | None = None  # a path in the target, or an absolute one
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
    lease_s: Annotated[float, Meta(ge=1, le=3600)] = 15.0


class Retention(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Counted from a run's ending. Run folders are never removed."""

    snapshot_days: Days = 7
    transcript_days: Days = 30


class DatabaseSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """With no URL, the database is a SQLite file in the state folder."""

    url: str | None = None
    password_file: Word | None = None  # a full path, or the name of a systemd credential

    def __repr__(self) -> str:
        return "DatabaseSettings(...)"  # the URL may hold the password


class Webhook(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `[webhooks.NAME]` table. A file is a full path, or the name of a systemd credential."""

    url: str | None = None
    url_file: Word | None = None
    secret_file: Word | None = None
    form: Literal["json", "slack"] = "json"
    events: Annotated[tuple[Kind, ...], Meta(min_length=1)] = KINDS
    grades: Annotated[tuple[Grade, ...], Meta(min_length=1)] = GRADES

    def __repr__(self) -> str:
        return "Webhook(...)"  # the URL may be a secret


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    default_model: str = msgspec.field(default="builtin", name="model")
    verifier_model: str | None = None
    profile: Profile = "standard"
    budget: Count | Literal["auto"] | None = None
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
    database: DatabaseSettings = DatabaseSettings()
    webhooks: Annotated[dict[Word, Webhook], Meta(max_length=100)] = {}


def path() -> Path | None:
    """The file in use, if there is one."""
    if named := os.environ.get("VULNHUNT_CONFIG"):
        return Path(named).expanduser()
    usual = (platformdirs.user_config_path("vulnhunt") / "config.toml", Path("/etc/vulnhunt/config.toml"))
    return next((each for each in usual if os.path.exists(each)), None)


def load() -> Config:
    if (file := path()) is None:
        return Config()
    text, name = read_text(file, "the configuration", BYTES_MAX), f"the configuration {file}"
    return from_toml(text, name, Config, FORMAT_VERSION, lambda _, given: file.parent / Path(given).expanduser())
