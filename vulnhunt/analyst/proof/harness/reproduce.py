# mypy: ignore-errors
"""Give the input on stdin to the entry point that case.json names, and say what happened at its sink."""

import json
import os
import sys

from application import HERE, Application, NotStarted
from client import NO_ANSWER, Session, accounts
from observe import Observer


def start(job):
    """Start the target and print what job(application, visitor, observer) returns. Its own output is not printed."""
    case = json.loads((HERE / "case.json").read_text())
    observer, application = Observer(case), Application()
    try:
        application.prepare()
        address = application.launch(case)
        Session(address, application.start).install()
        text = job(application, Session(address, application.start), observer)
    except (NotStarted, *NO_ANSWER) as error:
        text = json.dumps({"start_error": {"text": str(error)}, "output": application.output()[-4000:]})
    print(text.encode(errors="backslashreplace").decode(), flush=True)
    os._exit(0)


def main():
    request = json.load(sys.stdin)

    def job(application, session, observer):
        if observer.case["signed_in"]:
            session.enter(accounts(application.start)[0])
        effect = observer.attempt(session, request)
        lines = [observer.outcome]
        if observer.entered:
            lines.append("ENTRY POINT RAN: {file}:{first}".format(**observer.case["entry"]))
        if effect:
            lines.append("BOUNDARY FAILED at {file}:{first}: ".format(**observer.case["sink"]) + effect)
        return "\n".join(lines)

    start(job)


if __name__ == "__main__":
    main()
