"""Reproductions of Python flows. The files in `harness/` run only in the sandbox, and are never imported here."""
