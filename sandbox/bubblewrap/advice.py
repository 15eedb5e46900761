"""What mends a host on which bubblewrap cannot start a container."""

import re
from contextlib import suppress
from pathlib import Path

_SYSCTLS = Path("/proc/sys")
_PROFILE = "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict"
# (setting, the value that is in the way, advice)
_OBSTACLES = (
    (
        "user.max_user_namespaces",
        "0",
        "User namespaces are off: `sudo sysctl -w user.max_user_namespaces=15000`",
    ),
    (
        "kernel.unprivileged_userns_clone",
        "0",
        "User namespaces are for root alone: `sudo sysctl -w kernel.unprivileged_userns_clone=1`",
    ),
    (
        "kernel.apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor restricts user namespaces, so /usr/bin/bwrap needs its profile: `sudo apt install apparmor-profiles "
        f"&& sudo cp {_PROFILE} /etc/apparmor.d/ && sudo apparmor_parser -r /etc/apparmor.d/{Path(_PROFILE).name}`",
    ),
)


def on_failure(error: str) -> str | None:
    if "Unknown option" in error:
        return "The sandbox needs bubblewrap 0.5 or later"
    if not re.search("namespace|not permitted|Permission denied", error):
        return None
    for setting, value, advice in _OBSTACLES:
        with suppress(OSError):
            if (_SYSCTLS / setting.replace(".", "/")).read_text().strip() == value:
                return advice
    return (
        "bubblewrap must be able to make namespaces and mount /proc. Most containers forbid that, as does a systemd "
        "unit that is stricter than vulnhunt.service: run vulnhunt outside them, or use Docker"
    )
