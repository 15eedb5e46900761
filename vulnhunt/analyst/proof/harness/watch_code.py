# mypy: ignore-errors
"""Fails if the sink evaluates the input far enough to make a call that does nothing, such as sys.audit("vulnhunt")."""


def watch(case, observer):
    return lambda response: next((f"the input made the process call a {each}" for each in observer.seen("code")), None)
