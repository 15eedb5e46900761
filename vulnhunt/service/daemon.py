"""The daemon's life: start, serve, drain."""

import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, suppress

import anyio

from actors import ActorError, Address
from actors.tasks import for_each
from vulnhunt import __version__
from vulnhunt.audit.fleet import Refrain
from vulnhunt.audit.pools import Drain
from vulnhunt.models.specs import resolve
from vulnhunt.service import places
from vulnhunt.service.access import Rules, group_id
from vulnhunt.service.api import Api
from vulnhunt.service.config import Config
from vulnhunt.service.listener import bound, listening
from vulnhunt.service.local import LocalService
from vulnhunt.service.relay import Relay
from vulnhunt.service.runtime import Runtime, open_runtime
from vulnhunt.service.signals import stop_signals, until_next
from vulnhunt.service.submit import shortage
from vulnhunt.service.systemd import Notifier, activated_socket
from vulnhunt.service.webhooks import Sender, hooks_of

_DESCRIPTORS = 65_536
_STATUS_S = 10.0
_FITNESS_S = 0.25

log = logging.getLogger(__name__)


async def serve(config: Config) -> None:
    """Returns once a signal has stopped it. Runs that are not finished go on at the next start."""
    rules, notifier, activated = Rules(config), Notifier(), activated_socket()
    for spec in {config.default_model, config.verifier_model or config.default_model, *config.models}:
        resolve(spec, config.models, None)
    hooks = hooks_of(config.webhooks)
    _tune()
    with anyio.open_signal_receiver(*stop_signals()) as signals:
        async with open_runtime(config, daemon=True) as runtime, anyio.create_task_group() as tasks:
            await runtime.measure_disk()
            await tasks.start(Sender(runtime, hooks).run)
            api = Api(runtime, rules, Relay(tasks))
            with activated or _own_socket(config, rules) as listener:
                address, resumed = listener.getsockname(), runtime.statuses.counts().total()
                with listening(listener, api, rules.serves, config.fleet.request_s):
                    log.info("vulnhunt %s listens on %s, and resumes %d runs", __version__, address, resumed)
                    notifier.say("READY=1", patience_s=30)
                    tasks.start_soon(_reassure, notifier, runtime)
                    if runtime.stored.home.server is not None:
                        tasks.start_soon(_refrain_when_unfit, runtime)
                    await anext(signals)
                    await _drain(runtime, notifier, signals)
            tasks.cancel_scope.cancel()
    log.info("stopped")


def _own_socket(config: Config, rules: Rules) -> AbstractContextManager[socket.socket]:
    if config.access.socket_group is not None:
        return bound(places.sockets()[0], 0o660, group_id(config.access.socket_group, "access.socket_group"))
    return bound(places.sockets()[0], 0o666 if rules.serves_others else 0o600, None)


def _tune() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # model requests, clients and containers need far more than the usual 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
    # After each system call, the socket's thread waits this long for the actors' thread. The default is 5 ms.
    sys.setswitchinterval(0.0002)
    # A collection stops every thread while it walks its objects: so the young ones are small, and a full one is rare.
    gc.freeze()
    gc.set_threshold(700, 2, 1500)


async def _reassure(notifier: Notifier, runtime: Runtime) -> None:
    """From the loop itself, so that the watchdog notices when that is stuck."""
    while True:
        health = await LocalService(runtime).health()
        status = f"STATUS={health.state}: {health.running} running, {health.queued} queued, {health.held} held"
        notifier.say(status, *(["WATCHDOG=1"] if notifier.watchdog_s else []))
        await anyio.sleep(min(notifier.watchdog_s / 3 or _STATUS_S, _STATUS_S))


async def _refrain_when_unfit(runtime: Runtime) -> None:
    while True:
        why = "it is stopping" if runtime.stopping else "its disk is nearly full" if shortage(runtime) else ""
        await runtime.fleet.tell(Refrain(why))
        await anyio.sleep(_FITNESS_S)


async def _drain(runtime: Runtime, notifier: Notifier, signals: AsyncIterator[signal.Signals]) -> None:
    """Agents that have begun are paid for, so they get time to finish. A second signal takes it away."""
    drain_s = runtime.config.fleet.drain_s
    runtime.stopping = True
    notifier.say("STOPPING=1", f"EXTEND_TIMEOUT_USEC={round((drain_s + 60) * 1e6)}", patience_s=5)
    log.info("stopping: the agents at work have %g s to finish", drain_s)

    async def drain_pool(pool: Address[Drain]) -> None:
        with suppress(ActorError):
            await pool.ask(Drain(), timeout_s=drain_s)

    async with until_next(signals):
        await for_each((runtime.actors.hunters, runtime.actors.verifiers), drain_pool, at_once=2)
