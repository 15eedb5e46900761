"""Runs untrusted code in containers under controls that are proved first. Knows nothing of audits."""
