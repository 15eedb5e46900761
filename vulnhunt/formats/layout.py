"""Which files a run folder has, and how the two files with a fixed format go on in parts."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any

from msgspec import Struct

from vulnhunt.formats.documents import FINDINGS_LIMITS, LEDGER_LIMITS, Limits, split
from vulnhunt.formats.findings import findings_errors
from vulnhunt.formats.ledger import labels_of, ledger_errors

METADATA = "run-metadata.json"
FILES = "coverage-files.json"
DETAILS = "finding-details.json"
SARIF = "findings.sarif"
REPORT = "REPORT.md"
FINDINGS_DETAIL = "FINDINGS-DETAIL.md"
NEEDS_VALIDATION = "NEEDS-VALIDATION.md"
ARCHITECTURE = "architecture.md"
PAGE = "report.html"
MARKDOWN = (REPORT, FINDINGS_DETAIL, NEEDS_VALIDATION, ARCHITECTURE)

# From format 2 on, the metadata holds the hash of each other file that is rendered, and a hash of its own content.
FILE_HASHES, OWN_HASH = "file_sha256", "metadata_sha256"


class Format(Struct, frozen=True):
    stem: str
    key: str  # what its items are sorted by
    limits: Limits
    errors: Callable[[object], tuple[str, ...]]

    def name(self, part: int = 1) -> str:
        return f"{self.stem}.json" if part == 1 else f"{self.stem}-{part}.json"

    def parts(self, items: Iterable[object]) -> dict[str, bytes]:
        return {self.name(number): part for number, part in enumerate(split(items, self.limits), 1)}

    def whole_errors(self, parts: Mapping[str, Any]) -> list[str]:
        """What is wrong with each decoded part, or else with the parts taken together."""
        errors = [f"{name}: {error}" for name, part in parts.items() for error in self.errors(part)]
        if errors or len(parts) < 2:
            return errors
        for before, after in pairwise(name for name, part in parts.items() if part):
            if parts[after][0][self.key] <= parts[before][-1][self.key]:
                errors.append(f"{after}: $[0].{self.key}: must sort after the last one of {before}")
        if self is LEDGER:
            labels = [labels_of(unit) for part in parts.values() for unit in part]
            if len(set(labels)) < len(labels):
                errors.append(f"{self.name()}: units in different parts have the same labels")
        return errors


FINDINGS = Format("findings", "fingerprint", FINDINGS_LIMITS, findings_errors)
LEDGER = Format("coverage-ledger", "coverage_id", LEDGER_LIMITS, ledger_errors)


def own_hash(metadata: Mapping[str, object]) -> str:
    """Of its content and not of its bytes, since the hash is among them."""
    content = {key: value for key, value in metadata.items() if key != OWN_HASH}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
