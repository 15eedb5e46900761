"""What a command is given and what is kept of its output. The same for agents, replays and people."""

import re

from msgspec.structs import replace

from sandbox.engine import SCRATCH, TARGET, Command, Environment
from sandbox.interface import Execution, SandboxError

TEMPORARY = f"{SCRATCH}/.tmp"
# Linux refuses a single argument of 128 KiB.
_COMMAND_BYTES_MAX = 120_000
_PATH_DEPTH_MAX, _NAME_BYTES_MAX = 32, 255


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def path_parts(path: str) -> list[str]:
    """The parts of a path that stays below the folder that it is relative to."""
    parts = path.split("/")
    if any(part in ("", ".", "..") or not part.isprintable() for part in parts):
        raise SandboxError(f"{path[:200]!r} is not a plain relative path: leave out a leading '/', '.' and '..'")
    if len(parts) > _PATH_DEPTH_MAX or any(len(encoded(part)) > _NAME_BYTES_MAX for part in parts):
        raise SandboxError(f"{path[:200]!r} is over {_PATH_DEPTH_MAX} deep or has a name over {_NAME_BYTES_MAX} bytes")
    return parts


def command(
    environment: Environment,
    argv: tuple[str, ...],
    timeout_s: float,
    *,
    env: tuple[tuple[str, str], ...] = (),
    folder: str = TARGET,
) -> Command:
    """`argv` with the allowlisted environment, in which the source in `folder` shadows any installed copy."""
    texts = (*argv, *(f"{name}={value}" for name, value in env))
    if not argv or not argv[0]:
        raise SandboxError("there is no command to run")
    if any(re.search("[\0\ud800-\udfff]", text) for text in texts):
        raise SandboxError("a command and its variables must be UTF-8 with no NUL: put such data in a file")
    if sum(len(encoded(text)) + 1 for text in texts) > _COMMAND_BYTES_MAX:
        raise SandboxError(f"the command is over {_COMMAND_BYTES_MAX} bytes: put it in a file and run that")
    for name, _ in env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise SandboxError(f"{name[:100]!r} is not the name of an environment variable")
    if not timeout_s > 0:
        raise SandboxError(f"a timeout must be above zero, not {timeout_s}")
    variables = {
        "HOME": SCRATCH,
        "TMPDIR": TEMPORARY,
        "XDG_CACHE_HOME": f"{SCRATCH}/.cache",
        "USER": "sandbox",
        "LANG": "C.UTF-8",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",  # so that output is not lost when a limit ends the process
        **dict(environment.env),
    }
    for name, below in (("PYTHONPATH", "src"), ("NODE_PATH", "src"), ("RUBYLIB", "lib"), ("PERL5LIB", "lib")):
        variables[name] = ":".join(filter(None, (folder, f"{folder}/{below}", variables.get(name))))
    return Command(argv=argv, env=tuple((variables | dict(env)).items()), timeout_s=timeout_s, folder=folder)


def capped(execution: Execution, output_bytes: int) -> Execution:
    """Keep the start of each stream. Neither can crowd the other out of its half."""
    stdout, stderr = execution.stdout, execution.stderr
    if len(stdout) + len(stderr) <= output_bytes:
        return execution
    stderr = stderr[: max(output_bytes // 2, output_bytes - len(stdout))]
    return replace(execution, stdout=stdout[: output_bytes - len(stderr)], stderr=stderr, truncated=True)
