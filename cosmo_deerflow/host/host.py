"""Wires DeerFlow to its Synadia subject and to a cosmonapse namespace."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable

from cosmonapse import Dendrite
from nats.aio.client import Client

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.deerflow import ServiceNeuron, axon_defaults, events_name, namespace_scope
from cosmo_deerflow.errors import BridgeError, Forbidden
from cosmo_deerflow.host.metrics import metrics
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.jobs.service import JobService
from cosmo_deerflow.runs.runtime import Runtime
from cosmo_deerflow.settings.agent import AgentSettings, slug
from cosmo_deerflow.synadia.commands import DeerFlowTranslator
from cosmo_deerflow.synadia.dendrite import SynadiaDendrite
from cosmo_deerflow.synapse.axon import StreamingAxon
from cosmo_deerflow.synapse.local import LocalSynapse

log = logging.getLogger(__name__)

FIRST_CHECK_S = 5
# The Neuron's own limits are the ones that callers meet. The adapter's lie beyond them, so that a full
# host still takes /stop and /result, and a timeout is reported by the side that cancels the run.
SPARE_PROMPTS = 64
SPARE_S = 300


class Host:
    """`start` leaves all that it opens on the process's stack, draining first."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._settings = settings = process.settings
        bucket = settings.object_store

        async def connection() -> Client:
            return (await process.link()).nc

        self._runtime = Runtime(settings, Bucket(bucket, connection) if bucket else None, connection)
        self._services: list[JobService] = []
        self._drains: list[Callable[[], Awaitable[None]]] = []

    async def start(self, *, synadia: bool, neuron: bool) -> None:
        stack, settings, runtime = self._process.stack, self._settings, self._runtime
        stack.push_async_callback(runtime.aclose)
        if settings.metrics_port:
            stack.enter_context(metrics(runtime, settings.metrics_host, settings.metrics_port))
        dendrites = [
            *(await self._synadia_side() if synadia else []),
            *([await self._neuron_side()] if neuron else []),
        ]
        if runtime.bucket:
            await runtime.bucket.open()
        await self._first_check(private=synadia and not (settings.session or settings.shared_memory))
        for service in self._services:
            await service.start()
        for dendrite in dendrites:
            await stack.enter_async_context(dendrite)
        stack.push_async_callback(self._drain)
        if neuron:
            log.info("serving the Neuron %s in the namespace %s", settings.neuron_id, self._process.namespace)
        if synadia and not settings.session:
            log.info("each prompt has a private conversation; `--session default` makes one for all callers")

    async def _drain(self) -> None:
        await asyncio.gather(*(drain() for drain in self._drains))

    async def _first_check(self, *, private: bool) -> None:
        """Only long-term memory stops us here: a Gateway that is down may come back."""
        try:
            async with asyncio.timeout(FIRST_CHECK_S):
                await (self._runtime.accounts.require_private() if private else self._runtime.accounts.check())
        except Forbidden:
            raise
        except (BridgeError, TimeoutError) as error:
            log.warning("%s; prompts will fail until that is put right", str(error) or "DeerFlow does not answer")

    async def _synadia_side(self) -> list[Dendrite]:
        """The adapter reaches its Axon over a private Synapse, so no caller's text is broadcast."""
        settings, runtime, synapse = self._settings, self._runtime, LocalSynapse()
        options = settings.model_dump(include=set(AgentSettings.model_fields))
        options.update(
            max_runs=2 * (settings.max_runs + settings.max_queue) + SPARE_PROMPTS,
            max_queue=0,
            run_timeout_s=settings.run_timeout_s + SPARE_S,
        )
        adapter = SynadiaDendrite(
            synapse=synapse,
            nc=(await self._process.link()).nc,
            neuron_id=settings.neuron_id,
            translator=DeerFlowTranslator(settings.object_store),
            description="DeerFlow, a research agent. Send /help for its commands.",
            metadata={"commands": "cosmo-deerflow"} | ({"object_store": runtime.bucket.name} if runtime.bucket else {}),
            health=lambda: {
                "runs": runtime.limiter.taken,
                "queued": runtime.limiter.waiting,
                "max_runs": runtime.limiter.size,
                "gateway_reachable": bool(runtime.gateway.http.reachable),
            },
            **options,
        )
        name = settings.session
        thread = name if name is None or re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) else slug(name)
        events = events_name(settings, self._process.namespace)
        service = JobService(runtime, adapter.subject, session=thread, events_name=events)
        self._services.append(service)
        worker = Dendrite(synapse=synapse, role="worker", heartbeat_s=0, auto_bid=False)
        worker.attach_axon(StreamingAxon(neuron_id=settings.neuron_id, neuron=ServiceNeuron(service), private=True))
        self._drains += [adapter.drain, service.drain]
        return [worker, adapter]

    async def _neuron_side(self) -> Dendrite:
        namespace, neuron_id = self._process.namespace, self._settings.neuron_id
        events = events_name(self._settings, namespace)
        service = JobService(self._runtime, namespace_scope(namespace, neuron_id), events_name=events)
        self._services.append(service)
        axon = StreamingAxon(neuron_id=neuron_id, neuron=ServiceNeuron(service), **axon_defaults())
        synapse = await self._process.synapse()
        worker = Dendrite(synapse=synapse, namespace=namespace, dendrite_id=f"{neuron_id}-host", role="worker")
        worker.attach_axon(axon)
        self._drains += [axon.step_aside, service.drain]
        return worker
