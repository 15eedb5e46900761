"""The daemon's log: one JSON object a line, on standard error."""

import logging
from datetime import UTC, datetime

import orjson

from vulnhunt.audit.fleet import current_run

_CONTEXT = ("run_id", "agent_id", "user")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **({"run_id": run_id} if (run_id := current_run.get()) else {}),
            **{name: str(getattr(record, name)) for name in _CONTEXT if hasattr(record, name)},
            **({"exception": self.formatException(record.exc_info)} if record.exc_info else {}),
        }
        return orjson.dumps({key: text.encode(errors="replace").decode() for key, text in fields.items()}).decode()


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json())
    # Libraries stay at warnings: below that, an HTTP client logs each request with its address.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in ("vulnhunt", "sandbox", "actors"):
        logging.getLogger(package).setLevel(level.upper())
