"""`python as_user.py UID[,GID...] ARGUMENT...` is the vulnhunt command, run as a user who has no account.

Python and the checkout may lie under a home folder that this user cannot enter, so modules are found through
descriptors that are opened before root is given up.
"""

import os
import sys


def opened(folders):
    return [f"/proc/self/fd/{os.open(each, os.O_RDONLY)}" for each in folders if os.path.isdir(each)]


sys.path[:] = opened([os.path.join(os.path.dirname(__file__), "../.."), *sys.path[1:]])
for module in list(sys.modules.values()):
    if isinstance(getattr(module, "__path__", None), list):
        module.__path__[:] = opened(module.__path__)

uid, *groups = map(int, sys.argv.pop(1).split(","))
os.setgroups(groups)
os.setgid(uid)
os.setuid(uid)

from vulnhunt.cli.app import main  # noqa: E402

main()
