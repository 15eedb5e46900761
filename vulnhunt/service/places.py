"""Where state, socket and configuration are."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """The state folder. It may not exist yet."""
    named = os.environ.get("VULNHUNT_HOME") or os.environ.get("STATE_DIRECTORY", "").split(":")[0]
    return Path(named).expanduser().absolute() if named else platformdirs.user_state_path("vulnhunt")
