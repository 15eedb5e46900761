"""The rules of findings.json and coverage-ledger.json, as pure checks."""
