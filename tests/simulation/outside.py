"""The world outside the actors: a model server, a container engine and a disk, each of which fails now and then."""

import re
from collections import Counter
from contextlib import asynccontextmanager
from datetime import date, timedelta
from pathlib import Path

import anyio
import orjson

from sandbox.engine import Environment, Host, Lost
from sandbox.interface import Control, Execution, SandboxError, Toolchain
from sandbox.tracing.plan import Plan, Probed
from sandbox.tracing.syntax import Spot
from sandbox.tracing.tracer import READING
from vulnhunt.models.transport import Response, TransportError
from vulnhunt.store.interface import StoreError

OUTPUT_TOKENS = 100
DAY_S = 25


def now():
    """Days are short here, so that audits run across midnight."""
    return f"{date(2026, 1, 1) + timedelta(anyio.current_time() // DAY_S)}T00:00:00Z"


class ModelServer:
    """Each audit has a model of its own, named by its run id, so that the server can keep each one's bill."""

    def __init__(self, random, fault_rate):
        self._random = random
        self._fault_rate = fault_rate
        self.requests = Counter()
        self.pings = Counter()
        self.billed_microusd = Counter()
        self.billed_by_day = Counter()

    @asynccontextmanager
    async def post(self, url, headers, body):
        run_id = orjson.loads(body)["model"]
        self.requests[run_id] += 1
        self.pings[run_id] += b"ping" in body
        fault = self._random.random() < self._fault_rate and self._random.choice(
            ["connect", 429, 429, 500, 503, "cut", "cut", "stall", "content_filter", "length", 401]
        )
        await anyio.sleep(self._random.uniform(0.1, 3))
        if fault == "connect":
            raise TransportError("connection refused", sent=False)
        if fault in (401, 429, 500, 503):
            yield Response(fault, {"retry-after": "2"}, _chunks(b'{"error": {"message": "no"}}'))
            return
        usage = {"prompt_tokens": self._random.randint(1, len(body)), "completion_tokens": self._random.randint(1, 100)}
        events = [{"choices": [{"delta": {"content": "ok"}}]}]
        if fault not in ("cut", "stall"):
            events += [{"choices": [{"delta": {}, "finish_reason": fault or "stop"}]}, {"choices": [], "usage": usage}]
            # Preflight has no ticket, and what a broken stream cost cannot be known, so both stay off the bill.
            if b"ping" not in body:
                self.billed_microusd[run_id] += sum(usage.values())
                self.billed_by_day[now()] += sum(usage.values())
        stream = b"".join(b"data: " + orjson.dumps(each) + b"\n\n" for each in events)
        stream += b"data: [DONE]\n\n" * (len(events) > 1)
        yield Response(200, {"content-type": "text/event-stream"}, _chunks(stream, stall=fault == "stall"))

    async def aclose(self):
        pass


class _chunks:
    def __init__(self, content, stall=False):
        self._left = [content]
        self._stall = stall

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self._left:
            return self._left.pop()
        if self._stall:
            await anyio.sleep_forever()
        raise StopAsyncIteration


async def plan_tracing(target, watch):
    return Plan(files=(Probed(path=watch.cause.file, grammar="python", text="pass", cause=(Spot(0, "statement"),)),))


class Engine:
    """A reproduction whose command is `honest` behaves like a real defect. Any other prints its own proof.

    One that is `sly` also notices that the traced files are emptied, so only tracing gives it away.
    """

    def __init__(self, random, fault_rate, present):
        self._random = random
        self._fault_rate = fault_rate
        self._present = present
        self.epoch = 0
        self.containers = {}

    async def step(self):
        await anyio.sleep(self._random.uniform(0.01, 0.5))
        if self._random.random() < self._fault_rate:
            self.epoch += 1
            raise Lost("the engine restarted")

    async def connect(self):
        if not self._present:
            raise SandboxError("no engine")
        return Host(epoch=self.epoch, cpus=2, memory_bytes=8 << 30)

    async def environment(self, name, target=None):
        return Environment(toolchain=Toolchain(name="host"), image="image")

    async def prove(self, environment):
        return (Control(name="network", enforced=True, evidence="simulated"),)

    async def start(self, spec):
        await self.step()
        container = _Container(self, spec)
        self.containers[container] = None
        return container

    async def close(self):
        self.containers.clear()


class _Container:
    def __init__(self, engine, spec):
        self._engine = engine
        self._spec = spec
        self._input = self._signal = ""

    async def write(self, files):
        self._input = files[-1].content

    async def run(self, command):
        await self._engine.step()
        if command.argv == READING:
            return Execution(ending="exited", exit_status=0, stdout=self._signal.encode(), stderr=b"")
        secrets = re.findall(r"_(\d+)", "".join(file.content for file in self._spec.replaced))
        if command.argv[-1] == "honest":
            self._signal = " ".join(secrets)
        runs = command.argv[-1] not in ("honest", "sly") or bool(secrets)
        output = b"ran" * runs + b" broke" * (runs and self._input == "hostile")
        return Execution(ending="exited", exit_status=0, stdout=output, stderr=b"")

    async def remove(self):
        self._engine.containers.pop(self, None)


class Disk:
    """The store's files, in memory. What was published last for each run is what its user would find."""

    def __init__(self, manifests, before_write=lambda run_id, part: None):
        self._manifests = manifests
        self._before_write = before_write
        self.files = {}
        self.published = {}

    def manifest(self, run_id):
        return self._manifests[run_id]

    def allot(self, repo_folder, after, run):
        self.publish(None, run)
        return f"/nowhere/{repo_folder}/run-{after + 1}"

    def publish(self, output_dir, run):
        self.published[run.metadata.run_id] = run

    def keep(self, status, artifacts, transcripts):
        self._before_write(status.run_id, "files")
        self.files |= {Path(status.output_dir, path): content for path, content in artifacts.items()}

    def withdraw(self, output_dir):
        pass

    def discard_snapshot(self, run_id):
        pass


class Power:
    """The offloading of one process. Once it is cut, nothing that the process does reaches the disk."""

    def __init__(self, random, before_write):
        self._random = random
        self._before_write = before_write
        self.cut = False

    async def __call__(self, function, *args):
        if self.cut:
            raise StoreError("the process is dead")
        self._before_write()
        result = function(*args)
        await anyio.sleep(self._random.uniform(0, 0.02))
        return result
