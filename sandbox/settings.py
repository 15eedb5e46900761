"""The `[sandbox]` table of the configuration."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import asdict

from sandbox.interface import Limits

HOST = "host"

_Positive: TypeAlias = Annotated[int, Meta(gt=0)]
_Address: TypeAlias = Annotated[str, Meta(pattern="^(https?|file)://")]


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    engine: Literal["auto", "docker", "bubblewrap"] = "auto"  # Docker if it answers or DOCKER_HOST is set
    limits: Limits = Limits()
    toolchain: Annotated[str, Meta(min_length=1)] = HOST  # for targets that `sandbox build` has not prepared
    commands_max: _Positive | None = None  # running at once; by default, from the host's CPUs and memory
    containers_max: _Positive | None = None  # held by leases at once; by default, from its memory
    artifact_bytes: _Positive = 4 << 20  # one promoted file
    artifacts_total_bytes: _Positive = 16 << 20  # all that one container promotes
    package_index: _Address | None = None  # by default, the one that the operator's pip uses
    npm_registry: _Address | None = None  # by default, the one that the operator's npm uses
    conda_channel: _Address | None = None  # a mirror of conda-forge; by default, as the operator's conda has it

    def __post_init__(self) -> None:
        for name, value in asdict(self.limits).items():
            if value <= 0:
                raise ValueError(f"limits.{name} must be above 0")
