"""Security audits of source repositories that cannot overstate themselves."""

__version__ = "0.1.0"
