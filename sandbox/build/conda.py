"""Installs one runtime with py-rattler. It is a program, so that it can be timed out and given its own variables.

It reads a JSON request, and prints the version that it installed and the names of all the package files.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any


async def install(request: dict[str, Any]) -> tuple[str, list[str]]:
    sys.path.append(request["rattler"])
    import rattler

    config = rattler.Config.load_from_default_locations("pixi").merge(rattler.Config.from_toml(request["config"]))
    client, cache = rattler.Client.from_config(config), Path(request["cache"])
    records = await rattler.solve(
        [request["channel"]],
        [rattler.MatchSpec(request["spec"])],
        gateway=rattler.Gateway(cache_dir=cache / "repodata", client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        request["prefix"],
        cache_dir=cache / "packages",
        execute_link_scripts=False,
        show_progress=False,
        client=client,
        alternative_target_prefix=request["mounted_at"],
    )
    (version,) = (str(each.version) for each in records if each.name.normalized == request["spec"].split()[0])
    return version, sorted(each.file_name for each in records)


if __name__ == "__main__":
    try:
        print(json.dumps(asyncio.run(install(json.load(sys.stdin)))), flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # py-rattler's threads may outlive the interpreter's own exit
