"""The adapter: a Dendrite that republishes one Neuron on `agents.{prompt,status,hb}`."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from cosmonapse import Dendrite, Signal, Synapse
from cosmonapse.synapse.base import Subscription
from nats import errors as nats_errors
from nats.aio.client import Client
from pydantic import ValidationError
from synadia_ai.agents import SenderInfo, VerifiedSender

from cosmo_deerflow.concurrency import FAREWELL_S, BackgroundTasks
from cosmo_deerflow.errors import BadSetting, first_problem
from cosmo_deerflow.settings.agent import AgentSettings, require_owner, size_as_text, size_in_bytes
from cosmo_deerflow.synadia.driver import Route
from cosmo_deerflow.synadia.handler import PromptHandler
from cosmo_deerflow.synadia.peers import Standby, has_replica
from cosmo_deerflow.synadia.service import Service
from cosmo_deerflow.synadia.translator import PassThrough, Translator
from cosmo_deerflow.synapse.liveness import LivenessProbe
from cosmo_deerflow.synapse.local import LocalSynapse
from cosmo_deerflow.synapse.sizes import limit_of

log = logging.getLogger(__name__)

HEARTBEAT_S = 10


class SynadiaDendrite(Dendrite):
    """Serves the Neuron `neuron_id` of a Synapse to Synadia callers on `nc`.

    `settings` are those of AgentSettings; `owner` is required. `health` adds fields to heartbeats and
    status replies, and `metadata` to discovery. Connect `nc` with `max_reconnect_attempts=-1`.
    """

    def __init__(
        self,
        *,
        synapse: Synapse,
        nc: Client,
        neuron_id: str,
        namespace: str = "default",
        translator: Translator | None = None,
        description: str = "",
        health: Callable[[], Mapping[str, object]] = dict,
        metadata: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(synapse=synapse, namespace=namespace, dendrite_id="synadia-adapter", auto_bid=False)
        try:
            self.options = options = AgentSettings.model_validate(settings, extra="forbid")
        except ValidationError as error:
            raise BadSetting(first_problem(error)) from None
        require_owner(options)
        self.subject = f"agents.prompt.{options.address}"
        self._nc = nc
        self._translator = translator or PassThrough()
        self._description = description or f"The cosmonapse Neuron {neuron_id}"
        self._health = health
        self._watch = None if isinstance(synapse, LocalSynapse) else LivenessProbe(synapse, namespace, neuron_id)
        self._metadata = {
            **({"neuron": f"{namespace}.{neuron_id}"} if self._watch else {}),
            **(metadata or {}),
        }
        route = Route(self, neuron_id, limit_of(synapse), self._watch, options.run_timeout_s, options.query_timeout_s)
        self.desk = PromptHandler(nc, route, options, self._translator)
        self._standby = Standby(nc, options.address) if options.session else None
        self._service: Service | None = None
        self._retired: list[Service] = []
        self._signals: Subscription | None = None
        self._tasks = BackgroundTasks()

    async def start(self) -> None:
        if self._signals:
            return
        await super().start()
        # One subscription for all types: NATS keeps order only within a subscription.
        self._signals = await self.synapse.subscribe(f"cosmonapse.{self.namespace}.*", self._on_signal)
        if self._watch:
            await self._watch.probe()  # a Neuron that blocks at its first prompt is then known to exist
        await self.desk.start()
        if self._standby:
            await self._standby.listen()
        if not self._standby or await self._standby.is_vacant():
            await self._serve()
        if self._standby:
            self._tasks.spawn(self._standby.run(self._serve, self._stand_down))

    async def drain(self) -> None:
        """New prompts go to other replicas, or get 429. Those in flight get `drain_s` to finish."""
        await self._tasks.close()
        await asyncio.gather(self.desk.drain(), self._hand_over())

    async def stop(self, reason: str | None = None) -> None:
        if self._signals:
            await self.drain()
            await self._stand_down()
            for service in self._retired:
                with suppress(nats_errors.Error, TimeoutError):
                    await asyncio.wait_for(service.stop(), FAREWELL_S)
            self._retired.clear()
            if self._standby:
                await self._standby.aclose()
            await self.desk.stop()
            await self._signals.unsubscribe()
            self._signals = None
        await super().stop(reason)

    async def _serve(self) -> None:
        options, since = self.options, time.time()
        agent, owner, session = options.address.split(".")
        limit = min(size_in_bytes(options.max_payload or "1GB"), self._nc.max_payload)
        service = Service(
            agent=agent,
            owner=owner,
            session_name=session,
            nc=self._nc,
            description=self._description,
            max_payload=size_as_text(limit),
            how_to_send_more=self._translator.how_to_send_more,
            heartbeat_interval_s=HEARTBEAT_S,
            heartbeat_extras=lambda: {"serving_since": since, **self.desk.load(), **self._health()},
            extra_metadata=self._metadata,
            keepalive_interval_s=None,  # our own acks also tell whether the caller is still there
            # Past this number the SDK makes callers wait in silence; the PromptHandler refuses them first.
            max_concurrent_prompts=2 * (options.max_runs + options.max_queue) + 1024,
            min_sender_trust="signed" if options.allowed_senders else "any",
            accept_sender=self._admits if options.allowed_senders else None,
        )
        service.on_prompt(self.desk.serve)
        await service.start()
        self._service = service
        if self._standby:
            self._standby.serving(service.instance_id, since)
        log.info("serving %s", self.subject)

    async def _hand_over(self) -> None:
        if self._service and await has_replica(self._nc, self.options.address, self._service.instance_id):
            await self._stand_down()

    async def _stand_down(self) -> None:
        if service := self._service:
            self._service = None
            self._retired.append(service)
            with suppress(TimeoutError):
                await asyncio.wait_for(service.leave(), FAREWELL_S)

    def _admits(self, sender: SenderInfo | None) -> bool:
        return isinstance(sender, VerifiedSender) and sender.id.user in (self.options.allowed_senders or ())

    async def _on_signal(self, signal: Signal) -> None:
        if self._watch:
            self._watch.note(signal)
        if trace := self.desk.traces.get(signal.trace_id):
            trace.put(signal)
