"""One trial of a reproduction, from a clean container to its receipt."""

from hashlib import sha256

from msgspec.structs import replace

from sandbox.commands import capped, command, encoded, path_parts
from sandbox.engine import SCRATCH, TARGET, Container, Spec
from sandbox.interface import File, Receipt, Replay, SandboxError, Trial

_INPUT, _COPY = ".input", "target"
_TRIALS_MAX = 16


def refuse_malformed(replay: Replay) -> None:
    if len(replay.trials) > _TRIALS_MAX:
        raise SandboxError(f"a replay has at most {_TRIALS_MAX} trials")
    reserved = (_INPUT, _COPY) if replay.reproduction.writable_copy else (_INPUT,)
    paths = [file.path for file in replay.reproduction.files]
    for path in paths:
        if (first := path_parts(path)[0]) in reserved:
            raise SandboxError(f"{SCRATCH}/{first} is made by the replay itself: give {path!r} another name")
        if paths.count(path) > 1:
            raise SandboxError(f"the reproduction has two files named {path!r}")


async def run_trial(container: Container, spec: Spec, replay: Replay, trial: Trial) -> Receipt:
    reproduction, environment, timeout_s = replay.reproduction, spec.environment, spec.limits.wall_clock_s
    folder = f"{SCRATCH}/{_COPY}" if reproduction.writable_copy else TARGET
    if reproduction.writable_copy:
        script = f"cp -RP {TARGET} {folder} && chmod -R u+w {folder}"
        copy = await container.run(command(environment, ("sh", "-c", script), timeout_s))
        if copy.exit_status != 0:
            raise SandboxError(
                f"no writable copy of the target could be made ({copy.ending}): reproduce without one, "
                "or raise scratch_bytes and scratch_files under [sandbox.limits]"
            )
    await container.write((*reproduction.files, File(_INPUT, trial.input)))
    stdin = f"{SCRATCH}/{_INPUT}"
    asked = command(environment, ("sh", "-c", reproduction.command), timeout_s, env=(("INPUT", stdin),), folder=folder)
    raw = await container.run(replace(asked, stdin=stdin))
    kept = capped(raw, spec.limits.output_bytes)
    between = b"\n" if kept.stdout and kept.stderr and not kept.stdout.endswith(b"\n") else b""

    def seen(text: str) -> bool:
        return encoded(text) in raw.stdout or encoded(text) in raw.stderr

    return Receipt(
        trial=trial.name,
        command=reproduction.command,
        input_sha256=_hash(trial.input),
        file_sha256=tuple((file.path, _hash(file.content)) for file in reproduction.files),
        replaced=tuple(file.path for file in trial.replaced),
        snapshot=replay.snapshot,
        toolchain=environment.toolchain,
        limits=spec.limits,
        ending=raw.ending,
        exit_status=raw.exit_status,
        output=(kept.stdout + between + kept.stderr).decode(errors="replace"),
        truncated=kept.truncated,
        ran_text_seen=seen(reproduction.ran_text),
        failure_text_seen=seen(reproduction.failure_text),
    )


def _hash(text: str) -> str:
    return sha256(encoded(text)).hexdigest()
