"""The adapter: a Dendrite that republishes one Neuron on `agents.{prompt,status,hb}`."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Unpack

from cosmonapse import Dendrite, Synapse
from nats import errors as nats_errors
from nats.aio.client import Client
from pydantic import ValidationError

from cosmo_deerflow.concurrency import FAREWELL_S, BackgroundTasks
from cosmo_deerflow.errors import BadSetting, first_problem, nearest, quoted
from cosmo_deerflow.settings.agent import AgentSettings, require_owner, size_as_text
from cosmo_deerflow.settings.keywords import AgentKeywords
from cosmo_deerflow.synadia.commands import PassThrough, Translator
from cosmo_deerflow.synadia.handler import PromptHandler
from cosmo_deerflow.synadia.peers import Standby, has_working_replica
from cosmo_deerflow.synadia.remote import ADAPTER
from cosmo_deerflow.synadia.sdk import Service
from cosmo_deerflow.synapse.driver import NeuronClient

log = logging.getLogger(__name__)

HEARTBEAT_S = 10


class SynadiaDendrite(Dendrite):
    """A Dendrite that serves the Neuron `neuron_id` of its Synapse to Synadia callers on `nc`.

    `owner` is required. `health` adds fields to heartbeats and status replies, and `metadata` to discovery.
    Each of `on_failure` gets a label for the caller and the code of a prompt that failed. Connect `nc` with
    `max_reconnect_attempts=-1`.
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
        **settings: Unpack[AgentKeywords],
    ) -> None:
        super().__init__(synapse=synapse, namespace=namespace, dendrite_id="synadia-adapter", auto_bid=False)
        for name in settings.keys() - AgentSettings.model_fields.keys():
            raise BadSetting(f"There is no setting {quoted(name)}{nearest(name, AgentSettings.model_fields)}")
        try:
            self.options = AgentSettings.model_validate({k: v for k, v in settings.items() if v is not None})
        except ValidationError as error:
            raise BadSetting(first_problem(error)) from None
        require_owner(self.options)
        self.subject = f"agents.prompt.{self.options.address}"
        translator, neuron = translator or PassThrough(), NeuronClient(self, neuron_id)
        self._prompts = PromptHandler(nc, neuron, self.options, translator)
        self.on_failure = self._prompts.on_failure
        self._nc = nc
        self._description = description or f"The cosmonapse Neuron {neuron_id}"
        self._health = health
        origin = {} if neuron.is_local else {"neuron": f"{namespace}.{neuron_id}"}
        self._metadata = {**ADAPTER, **origin, **translator.metadata, **(metadata or {})}
        self._can_work = True
        self._standby = Standby(nc, self.options.address, lambda: self._can_work) if self.options.session else None
        self._service: Service | None = None
        self._retired: list[Service] = []
        self._is_serving = False
        self._tasks = BackgroundTasks()

    async def start(self) -> None:
        if self._is_serving:
            return
        await super().start()
        self._is_serving = True
        await self._prompts.start()
        if self._standby:
            await self._standby.listen()
        if not self._standby or await self._standby.is_vacant():
            await self._serve()
        if self._standby:
            self._tasks.spawn(self._standby.run(self._serve, self._stand_down))

    async def set_can_work(self, can_work: bool) -> None:
        """Call after each check of the host's health. While it cannot work and a replica can, it takes no prompt."""
        self._can_work = can_work
        if service := self._service:
            joined = can_work or not await has_working_replica(self._nc, self.options.address, service.instance_id)
            if service is self._service:
                await service.set_joined(joined or self._can_work)

    async def drain(self) -> None:
        """New prompts go to other replicas, or get 429. Those in flight get `drain_s` to finish."""
        await self._tasks.close()
        await asyncio.gather(self._prompts.drain(), self._hand_over())

    async def stop(self, reason: str | None = None) -> None:
        if self._is_serving:
            await self.drain()
            await self._stand_down()
            while self._retired:
                with suppress(nats_errors.Error, TimeoutError):
                    await asyncio.wait_for(self._retired.pop().stop(), FAREWELL_S)
            if self._standby:
                await self._standby.aclose()
            await self._prompts.stop()
            self._is_serving = False
        await super().stop(reason)

    async def _serve(self) -> None:
        prompts, since = self._prompts, time.time()
        agent, owner, session = self.options.address.split(".")
        service = Service(
            agent=agent,
            owner=owner,
            session_name=session,
            nc=self._nc,
            description=self._description,
            max_payload=size_as_text(prompts.max_payload),
            heartbeat_interval_s=HEARTBEAT_S,
            heartbeat_extras=lambda: {"serving_since": since, **self._load(), **self._health()},
            extra_metadata=self._metadata,
            max_concurrent_prompts=sys.maxsize,  # past it the SDK makes callers wait in silence; we refuse them
            min_sender_trust="signed" if prompts.listed else "any",
        )
        service.serve_with(prompts.serve)
        await service.start()
        self._service = service
        if self._standby:
            self._standby.serving(service.instance_id, since)
        await self.set_can_work(self._can_work)
        log.info("serving %s", self.subject)

    def _load(self) -> dict[str, object]:
        slots, is_draining = self._prompts.slots, self._prompts.work.draining
        load = {"runs": slots.taken, "queued": slots.waiting, "max_runs": self.options.max_runs}
        return {**load, "draining": is_draining, "can_work": self._can_work and not is_draining}

    async def _hand_over(self) -> None:
        if self._service and await has_working_replica(self._nc, self.options.address, self._service.instance_id):
            await self._stand_down()

    async def _stand_down(self) -> None:
        if service := self._service:
            self._service = None
            self._retired.append(service)
            with suppress(TimeoutError):
                await asyncio.wait_for(service.leave(), FAREWELL_S)
