"""The rules of the audit, as frozen data and pure functions."""
