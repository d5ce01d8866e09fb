"""Wires DeerFlow to its Synadia subject and to a cosmonapse namespace."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import Self, Unpack

from cosmonapse import Dendrite

from cosmo_deerflow.concurrency import BackgroundTasks
from cosmo_deerflow.deerflow import ServiceNeuron, axon_defaults, events_name, namespace_scope
from cosmo_deerflow.errors import BadSetting, Forbidden
from cosmo_deerflow.host import checks
from cosmo_deerflow.host.health import Health
from cosmo_deerflow.host.process import DEFAULT_NAMESPACE, Process
from cosmo_deerflow.jobs.runtime import Runtime
from cosmo_deerflow.jobs.service import JobService
from cosmo_deerflow.settings.agent import AgentSettings, slug
from cosmo_deerflow.settings.keywords import AllKeywords
from cosmo_deerflow.settings.loading import Settings, load_settings
from cosmo_deerflow.synadia.commands import DESCRIPTION, DeerFlowTranslator
from cosmo_deerflow.synadia.dendrite import SynadiaDendrite
from cosmo_deerflow.synadia.remote import LOCAL
from cosmo_deerflow.synapse.axon import StreamingAxon
from cosmo_deerflow.synapse.local import LocalSynapse

log = logging.getLogger(__name__)


def _agent_scope(settings: Settings) -> str:
    return f"agents.prompt.{settings.address}"


def scopes_of(settings: Settings, *, synadia: bool) -> list[str]:
    """The scopes that `start` serves with these settings."""
    neuron = namespace_scope(settings.namespace or DEFAULT_NAMESPACE, settings.neuron_id)
    return [_agent_scope(settings)] * synadia + [neuron] * checks.serves_neuron(settings, synadia=synadia)


def agent_service(runtime: Runtime, settings: Settings, namespace: str) -> JobService:
    """The service for the Synadia subject's jobs. It stands by until it is told to serve."""
    name, listed = settings.session, settings.listed_senders
    thread = name if name is None or re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) else slug(name)
    scope, events = _agent_scope(settings), events_name(settings, namespace)
    return JobService(runtime, scope, session=thread, events_name=events, listed=listed, stands_by=True)


def neuron_service(runtime: Runtime, settings: Settings, namespace: str) -> JobService:
    """The service for the Neuron's jobs. It stands by until it is told to serve."""
    scope, events = namespace_scope(namespace, settings.neuron_id), events_name(settings, namespace)
    return JobService(runtime, scope, events_name=events, private=True, stands_by=True)


class HostState(Enum):
    """Where a host is in its life."""

    STARTING = "starting"
    SERVING = "serving"
    DRAINING = "draining"


class Host:
    """DeerFlow, served as a Synadia agent, a Neuron or both: what `cosmo-deerflow start` runs."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self._settings = settings = process.settings
        self.runtime = Runtime(settings, process.nats)
        self._health = Health(self.runtime)
        self._state = HostState.STARTING
        self._tasks = BackgroundTasks()
        self._axon: StreamingAxon | None = None
        self._services: list[JobService] = []
        self._drains: list[Callable[[], Awaitable[None]]] = []

    @classmethod
    @asynccontextmanager
    async def serve(
        cls, *, synadia: bool = True, config_file: str | Path | None = None, **settings: Unpack[AllKeywords]
    ) -> AsyncIterator[Self]:
        """Serves within a program, and drains on the way out. It handles no signal, and sets up no logging."""
        loaded = load_settings(settings, config_file)
        async with AsyncExitStack() as stack:
            host = cls(Process(loaded, stack))
            await host.start(synadia=synadia, neuron=checks.serves_neuron(loaded, synadia=synadia))
            yield host

    async def start(self, *, synadia: bool, neuron: bool, local: bool = False) -> None:
        """Starts serving. All that it opens goes on the process's stack, which drains the host before closing it.

        `local` says that the process runs its own NATS.
        """
        stack, settings, runtime = self.process.stack, self._settings, self.runtime
        checks.require_token_for_accounts(settings)
        if neuron:
            await checks.require_neuron_apart(self.process, synadia=synadia)
        if settings.metrics_port:
            await self._serve_metrics(settings.metrics_port)
        stack.push_async_callback(self._close)
        await runtime.database.open()
        if settings.tools_port:  # the tools start before DeerFlow's first run, and close after the last has drained
            from cosmo_deerflow.tools.server import serve_tools

            await serve_tools(self.process, runtime.database)
        dendrites = [
            *(await self._synadia_side(local) if synadia else []),
            *([await self._neuron_side()] if neuron else []),
        ]
        if runtime.bucket:
            await runtime.bucket.open()
        await self._first_check(private=checks.needs_privacy(settings, synadia=synadia, neuron=neuron))
        for service in self._services:
            await service.start()
        for dendrite in dendrites:
            await stack.enter_async_context(dendrite)
        stack.push_async_callback(self._drain)
        await self._health.report()  # an Axon can step aside only once it has started
        self._tasks.spawn(self._health.watch())
        self._state = HostState.SERVING
        if self._axon and not self._axon.stands_by:
            log.info("serving the Neuron %s in the namespace %s", settings.neuron_id, self.process.namespace)
        if synadia and not settings.session:
            log.info("each prompt has a private conversation; `--session default` makes one for all callers")

    def obstacles(self) -> list[str]:
        """Why a prompt sent now would not be served. Empty when the host is ready."""
        if self._state is not HostState.SERVING:
            return [f"The host is {self._state.value}"]
        away = [f"NATS at {link.servers} is away" for link in self.process.links if not link.nc.is_connected]
        return [*away, *([self._health.problem.message] if self._health.problem else [])]

    async def _drain(self) -> None:
        self._state = HostState.DRAINING
        for link in self.process.links:
            link.wait_at_most(self._settings.drain_s)
        await self._tasks.close()
        await asyncio.gather(*(drain() for drain in self._drains))

    async def _close(self) -> None:
        for service in self._services:
            await service.aclose()
        await self.runtime.aclose()

    async def _serve_metrics(self, port: int) -> None:
        if not find_spec("prometheus_client"):
            raise BadSetting("metrics_port needs the `metrics` extra: pip install 'cosmo-deerflow[metrics]'")
        from cosmo_deerflow.host.metrics import Metrics

        metrics = Metrics(self.runtime, self._health, self.obstacles)
        self.runtime.reports.on_run.append(metrics.count_run)
        self.runtime.reports.on_failure.append(metrics.count_failure)
        await self.process.stack.enter_async_context(metrics.served(self._settings.metrics_host, port))

    async def _first_check(self, *, private: bool) -> None:
        """Checks DeerFlow. Raises only if callers cannot be kept apart, since other faults may be mended later."""
        health = self._health
        health.private = private
        await health.check()
        if isinstance(health.problem, Forbidden):
            raise health.problem
        await health.report()
        await health.check_setup()
        if self.runtime.accounts.uses_token and not health.problem:
            log.info("deerflow_token is proven: each caller is a DeerFlow user of their own")
        elif self._settings.shared_memory and not self.runtime.accounts.uses_token:
            log.info("DeerFlow's long-term memory is shared: if it is on, what one caller says can reach the others")

    async def _synadia_side(self, local: bool) -> list[Dendrite]:
        """Makes the adapter and its Axon. They share a private Synapse, so that no caller's text is broadcast."""
        settings, runtime, synapse = self._settings, self.runtime, LocalSynapse()
        service = agent_service(runtime, settings, self.process.namespace)
        adapter = SynadiaDendrite(
            synapse=synapse,
            nc=(await self.process.link()).nc,
            neuron_id=settings.neuron_id,
            translator=DeerFlowTranslator(settings.object_store),
            description=DESCRIPTION,
            health=lambda: {
                "runs": runtime.limiter.taken,
                "queued": runtime.limiter.waiting,
                "max_runs": runtime.limiter.size,
                "gateway_reachable": self._health.reachable,
            },
            metadata=LOCAL if local else None,
            jobs=service,
            **settings.model_dump(include=set(AgentSettings.model_fields)),
        )
        adapter.on_failure.extend(runtime.reports.on_failure)
        worker = Dendrite(synapse=synapse, role="worker", heartbeat_s=0, auto_bid=False)
        worker.attach_axon(StreamingAxon(neuron_id=settings.neuron_id, neuron=ServiceNeuron(service), private=True))
        self._services.append(service)
        self._health.listeners.append(adapter.set_can_work)
        self._drains += [adapter.drain, service.drain]
        return [worker, adapter]

    async def _neuron_side(self) -> Dendrite:
        namespace, neuron_id = self.process.namespace, self._settings.neuron_id
        service = neuron_service(self.runtime, self._settings, namespace)
        axon = self._axon = StreamingAxon(
            neuron_id=neuron_id, neuron=ServiceNeuron(service), jobs=service, **axon_defaults()
        )
        synapse = await self.process.synapse()
        worker = Dendrite(synapse=synapse, namespace=namespace, dendrite_id=f"{neuron_id}-host", role="worker")
        worker.attach_axon(axon)
        self._services.append(service)
        self._health.listeners.append(axon.set_can_work)
        self._drains += [axon.step_aside, service.drain]
        return worker
