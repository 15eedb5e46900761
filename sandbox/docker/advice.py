"""What to tell the user of a host on which Docker is known not to give a working sandbox."""

from typing import Any

INSTEAD = 'install bubblewrap and set `engine = "bubblewrap"` under [sandbox]'


def on_failure(info: dict[str, Any]) -> str | None:
    """For a container that does not start or work. `info` is what the engine says of itself."""
    if "/snap/" in info.get("DockerRootDir", ""):
        return (
            "This Docker is a Snap, whose confinement lets no container start with no-new-privileges: "
            f"install Docker from your distribution's or Docker's own packages, or {INSTEAD}"
        )
    if _uses(info, "selinux"):
        return (
            "This Docker uses SELinux, which keeps containers from reading folders that are not labelled for them: "
            f"label the state folder, and any --target, with `chcon -R -t container_file_t FOLDER`, or {INSTEAD}"
        )
    return None


def on_survivors(info: dict[str, Any]) -> str | None:
    if _uses(info, "apparmor"):
        return (
            "AppArmor may be denying signals within containers, as on Ubuntu 25.10 and 26.04: "
            f"look for DENIED in `journalctl -k`, and update Docker and AppArmor, or {INSTEAD}"
        )
    return None


def _uses(info: dict[str, Any], module: str) -> bool:
    return any(f"name={module}" in option.split(",") for option in info.get("SecurityOptions") or ())
