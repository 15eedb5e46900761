"""Where a PostgreSQL database is."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Server:
    url: str = field(repr=False)  # it may hold the password
    password_file: Path | None = None
