"""Security audits of source repositories that cannot overstate themselves.

The names here are the public Python interface: a client of the daemon. Every other module may change.
Type checkers read them from `__init__.pyi`.
"""

__version__ = "0.2.0"

_HOMES = {
    "sandbox.interface": "SandboxError",
    "vulnhunt.store.rows": "News Status",
    "vulnhunt.errors": "InputError",
    "vulnhunt.formats.run": "Triage",
    "vulnhunt.method.index.queries": "DecisionQuery FindingQuery OverviewQuery Page RepoQuery",
    "vulnhunt.method.index.rows": "Decided Finding Overview Repo",
    "vulnhunt.service.client": "Client",
    "vulnhunt.service.interface": "fetch",
    "vulnhunt.service.orders": "Order",
    "vulnhunt.service.protocol": (
        "Busy Conflict Decision Decisions DiskFull FindingRecord Forbidden Health ListedTarget NotFound ServiceError "
        "TargetList Unreachable"
    ),
}
__all__ = sorted(name for names in _HOMES.values() for name in names.split())


def __getattr__(name: str) -> object:
    """Loaded at first use, since every command and worker process imports this package."""
    from importlib import import_module

    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'vulnhunt' has no attribute {name!r}")
