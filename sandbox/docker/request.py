"""What Docker is asked for, and the comparison of that with its own record of the container."""

from collections.abc import Iterable
from typing import Any

from sandbox import host
from sandbox.engine import SCRATCH, TARGET, TMP_BYTES, TMP_FILES, Spec, ulimits

# The container's first process. It reaps orphans, kills every other process for each line that it reads, and ends
# when its input does: so a container cannot outlive its connection to us, whatever becomes of us. It never forks,
# so it works at the process limit, and as process 1 it cannot be killed from inside.
_WARDEN = """
[ $$ = 1 ] || exit
trap '' INT; trap 'woke=1' CHLD; echo
while :; do
  woke=
  if read -r line; then kill -9 -1; echo; elif [ -z "$woke" ]; then exit; fi
done 2>/dev/null
"""


def container_request(spec: Spec, mounts: Iterable[tuple[str, str]], labels: dict[str, str]) -> dict[str, Any]:
    """`mounts` are added, read-only, to those of the environment and the target."""
    limits = spec.limits
    (uid, warden_gid), (_, gid) = host.users()
    writable = f"rw,exec,nosuid,nodev,mode=1777,uid={uid},gid={gid}"
    return {
        "Image": spec.environment.image,
        "Entrypoint": ["/bin/sh", "-c", _WARDEN],
        "Cmd": [],
        "User": f"{uid}:{warden_gid}",
        "Hostname": "sandbox",
        "WorkingDir": "/",
        "Labels": labels,
        "OpenStdin": True,
        "StdinOnce": True,
        "Healthcheck": {"Test": ["NONE"]},
        # With the mode "none" alone, the engine still runs its network set-up, which is much of a container's start.
        "NetworkDisabled": True,
        "HostConfig": {
            "NetworkMode": "none",
            "IpcMode": "none",  # or /dev/shm would be a third place to write
            "Sysctls": {"kernel.shm_rmid_forced": "1"},  # shared memory goes with its command
            "PidMode": "",
            "CgroupnsMode": "private",
            "Privileged": False,
            "Init": False,
            "AutoRemove": True,
            "ReadonlyRootfs": True,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            "LogConfig": {"Type": "none"},
            "NanoCpus": round(limits.cpus * 1e9),
            "Memory": limits.memory_bytes,
            "MemorySwap": limits.memory_bytes,
            "PidsLimit": limits.processes,
            "Ulimits": [{"Name": name, "Soft": value, "Hard": value} for name, value in ulimits(limits).items()],
            "Tmpfs": {
                **dict.fromkeys(spec.environment.hidden, "ro,size=4096,nr_inodes=1"),
                SCRATCH: f"{writable},size={limits.scratch_bytes},nr_inodes={limits.scratch_files}",
                "/tmp": f"{writable},size={TMP_BYTES},nr_inodes={TMP_FILES}",
            },
            "Mounts": [
                # Mounts below a read-only one would stay writable, so they are left out.
                {"Type": "bind", "Source": path, "Target": at, "ReadOnly": True, "BindOptions": {"NonRecursive": True}}
                for path, at in (*spec.environment.mounts, (spec.target, TARGET), *mounts)
            ],
        },
    }


def differences(request: dict[str, Any], record: dict[str, Any]) -> list[str]:
    """Where the record is not what was asked for. An engine drops a limit that its kernel lacks with a mere warning."""
    pairs = {name: (asked, record["HostConfig"].get(name)) for name, asked in request["HostConfig"].items()}
    pairs["User"] = request["User"], record["Config"].get("User")
    found = [f"{name} is {kept!r}, not {asked!r}" for name, (asked, kept) in pairs.items() if not _holds(asked, kept)]
    return found + [
        f"{mount['Destination']} is writable"
        for mount in record.get("Mounts") or ()
        if mount.get("RW") and mount.get("Type") != "tmpfs"
    ]


def _holds(asked: Any, kept: Any) -> bool:
    """An engine may add its defaults and leave out what is empty."""
    if isinstance(asked, dict):
        return isinstance(kept, dict) and all(_holds(value, kept.get(name)) for name, value in asked.items())
    if isinstance(asked, list):
        return all(any(_holds(item, other) for other in kept or ()) for item in asked)
    return bool(asked == kept or not (asked or kept))
