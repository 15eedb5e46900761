"""Build the source archive in /target with the packages in /target/needs, and write the wheel to standard output.

The first line is the wheel's name. With `ask`, a JSON list of what else the build needs is written instead.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import venv


def build(archive: str, backend_name: str, backend_paths: str, ask: str) -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    shutil.unpack_archive(archive, "/scratch/source")
    (top,) = (entry.path for entry in os.scandir("/scratch/source") if entry.is_dir())
    os.chdir(top)
    sys.path[:1] = [os.path.abspath(path) for path in json.loads(backend_paths)]
    module, _, attributes = backend_name.partition(":")
    backend = importlib.import_module(module)
    for attribute in filter(None, attributes.split(".")):
        backend = getattr(backend, attribute)
    with answer:
        if ask:
            answer.write(json.dumps(getattr(backend, "get_requires_for_build_wheel", list)()).encode())
        else:
            name = backend.build_wheel("/scratch")
            answer.write(name.encode() + b"\n")
            with open("/scratch/" + name, "rb") as wheel:
                shutil.copyfileobj(wheel, answer)


def isolate() -> None:
    """Start again in an environment that has none of the host's packages."""
    venv.create("/scratch/env", symlinks=True)
    packages = "/scratch/env/lib/python{}.{}/site-packages".format(*sys.version_info)
    with open(packages + "/needs.pth", "w") as file:
        file.write("import site; site.addsitedir('/target/needs')\n")
    env = dict(os.environ, PYTHONPATH="", PATH="/scratch/env/bin:/target/needs/bin:" + os.environ["PATH"])
    sys.exit(subprocess.call(["/scratch/env/bin/python", *sys.argv], env=env))


if __name__ == "__main__":
    if sys.prefix == "/scratch/env":
        build(*sys.argv[1:])
    else:
        isolate()
