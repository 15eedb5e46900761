"""Which files are application code, which a gate may not pass unexamined. In doubt, a file is."""

import re

from vulnhunt.method.target.survey import Purpose

_SCRIPTS = ("bash", "powershell", "batch", "awk")
_BUILD_SCRIPT = re.compile(r"\.(gradle\.kts|rake)$|(migrat|schema|seed).*\.sql$", re.IGNORECASE)


def is_application(path: str, language: str, purpose: Purpose) -> bool:
    return purpose in ("code", "template") and language not in _SCRIPTS and not _BUILD_SCRIPT.search(path)
