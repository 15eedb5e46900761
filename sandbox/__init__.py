"""Runs untrusted code in Docker under controls that are proved first. Knows nothing of audits."""
