"""The toolchains that `sandbox build` made, and which target each is for."""

from pathlib import Path


def name_for(state: Path, target: str | None) -> str | None:
    return None
