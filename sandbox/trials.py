"""One trial of a reproduction, from a clean container to its receipt."""

from hashlib import sha256
from urllib.parse import unquote_plus

from msgspec.structs import replace

from sandbox.commands import capped, command, encoded, path_parts
from sandbox.engine import SCRATCH, TARGET, Container, Spec
from sandbox.interface import File, Receipt, Replay, SandboxError, Trial
from sandbox.tracing.tracer import FOLDER, READING, SIGNALS, Tracer

_INPUT, _COPY = ".input", "target"
_TRIALS_MAX = 16
_READING_S = 30.0


def refuse_malformed(replay: Replay) -> None:
    if len(replay.trials) > _TRIALS_MAX:
        raise SandboxError(f"a replay has at most {_TRIALS_MAX} trials")
    reserved = (_INPUT, FOLDER, _COPY) if replay.reproduction.writable_copy else (_INPUT, FOLDER)
    paths = [file.path for file in replay.reproduction.files]
    for path in paths:
        if (first := path_parts(path)[0]) in reserved:
            raise SandboxError(f"{SCRATCH}/{first} is made by the replay itself: give {path!r} another name")
        if paths.count(path) > 1:
            raise SandboxError(f"the reproduction has two files named {path!r}")


async def run_trial(container: Container, spec: Spec, replay: Replay, trial: Trial, tracer: Tracer) -> Receipt:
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
    await container.write((*reproduction.files, *SIGNALS, File(_INPUT, trial.input)))
    stdin = f"{SCRATCH}/{_INPUT}"
    asked = command(environment, ("sh", "-c", reproduction.command), timeout_s, env=(("INPUT", stdin),), folder=folder)
    raw = await container.run(replace(asked, stdin=stdin))
    raw = replace(raw, stdout=tracer.without_probes(raw.stdout), stderr=tracer.without_probes(raw.stderr))
    reading = await container.run(command(environment, READING, _READING_S)) if tracer.files else None
    if reading and reading.exit_status not in (0, 1):  # with 1, the trial removed the files
        raise SandboxError(f"`stat` could not read what was traced ({reading.ending}, status {reading.exit_status})")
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
        failure_text_in_input=is_echo(reproduction.failure_text, trial.input),
        trace=tracer.trace(reading.stdout if reading else b""),
    )


def is_echo(text: str, given: str) -> bool:
    """Whether printing `given` would show `text`, even if it were first decoded as a URL or a JSON string is."""
    unescaped = given.replace('\\"', '"').replace("\\n", "\n").replace("\\/", "/").replace("\\\\", "\\")
    return any(text.strip() in each for each in (given, unquote_plus(given), unescaped))


def _hash(text: str) -> str:
    return sha256(encoded(text)).hexdigest()
