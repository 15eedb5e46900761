# mypy: ignore-errors
"""Start the application, sign in, and run the given command, which is told where and as whom to send requests."""

import json
import os
import subprocess
import sys

from application import WORK, Application, NotStarted
from client import NO_ANSWER, Session, accounts

COPY = "/scratch/target"


def main():
    subprocess.run(["rm", "-rf", str(WORK), "/scratch/data"], check=True)
    if os.getcwd() != COPY:
        subprocess.run(f"rm -rf {COPY} && cp -RP /target {COPY} && chmod -R u+w {COPY}", shell=True, check=True)
        os.chdir(COPY)
    application = Application()
    try:
        application.prepare()
        host, port = address = application.launch({})
        Session(address, application.start).install()
        sessions = [Session(address, application.start) for _ in range(3)]
        for session, account in zip(sessions[1:], accounts(application.start)):  # noqa: B905
            session.enter(account)
    except (NotStarted, *NO_ANSWER) as error:
        sys.exit(f"{application.output()}\nThe application did not start: {error}")
    env = {**application.env, "APP_URL": f"http://{f'[{host}]' if ':' in host else host}:{port}"}
    for name, session in zip(("VISITOR", "ACCOUNT_1", "ACCOUNT_2"), sessions):  # noqa: B905
        cookie = "; ".join(map("=".join, session.cookies.items()))
        env[name] = json.dumps({**session.headers, **({"Cookie": cookie} if cookie else {})})
    status = subprocess.call(sys.argv[1:], env={**env, "APP_LOG": str(WORK / "output")})
    application.stop()
    sys.exit(status)


main()
