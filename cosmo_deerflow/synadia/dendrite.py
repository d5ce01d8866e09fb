"""The adapter: a Dendrite that republishes one Neuron on `agents.{prompt,status,hb}`."""

import asyncio
import logging
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Unpack

from cosmonapse import Dendrite, Synapse
from nats import errors as nats_errors
from nats.aio.client import Client
from pydantic import ValidationError

from cosmo_deerflow.concurrency import FAREWELL_S, BackgroundTasks
from cosmo_deerflow.errors import BadSetting, first_problem
from cosmo_deerflow.settings.agent import AgentSettings, require_owner, size_as_text
from cosmo_deerflow.settings.keywords import AgentKeywords
from cosmo_deerflow.settings.loading import check_keywords
from cosmo_deerflow.standby import Claim, Election, JobHost, why_standing_by
from cosmo_deerflow.synadia.commands import PassThrough, Translator
from cosmo_deerflow.synadia.handler import PromptHandler
from cosmo_deerflow.synadia.peers import Rivals, has_working_replica
from cosmo_deerflow.synadia.remote import ADAPTER
from cosmo_deerflow.synadia.sdk import Service
from cosmo_deerflow.synapse.driver import NeuronClient

log = logging.getLogger(__name__)

HEARTBEAT_S = 10
HAND_OVER_EVERY_S = 0.5


class SynadiaDendrite(Dendrite):
    """A Dendrite that serves the Neuron `neuron_id` of its Synapse to Synadia callers on `nc`.

    `owner` is required. `health` adds fields to heartbeats and status replies, and `metadata` to discovery.
    Each of `on_failure` gets a label for the caller and the code of a prompt that failed. Connect `nc` with
    `max_reconnect_attempts=-1`. With `jobs`, it stands by while a host with another job store serves its subject.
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
        jobs: JobHost | None = None,
        **settings: Unpack[AgentKeywords],
    ) -> None:
        super().__init__(synapse=synapse, namespace=namespace, dendrite_id="synadia-adapter", auto_bid=False)
        check_keywords(settings, AgentSettings.model_fields)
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
        self._jobs = jobs
        self._store: tuple[str | None, float] = None, 0
        self._since = 0.0
        self._rivals = Rivals(nc, self.options.address, is_session=bool(self.options.session))
        why = (lambda _: "a named session has one host") if self.options.session else why_standing_by
        self._election = Election(self.subject, self._claim, self._rivals.find, self._set_serving, why)
        self._stop_listening: Callable[[], Awaitable[None]] | None = None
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
        if self._jobs:
            self._store = await self._jobs.identify_store()
        if self._jobs or self.options.session:
            self._stop_listening = await self._rivals.listen(self._election.hear)
            await self._election.begin()
            self._tasks.spawn(self._election.run())
        else:
            await self._serve()

    async def set_can_work(self, can_work: bool) -> None:
        """Call after each check of the host's health. While it cannot work and a replica can, it takes no prompt."""
        self._can_work = can_work
        if service := self._service:
            joined = can_work or not await has_working_replica(self._nc, self.options.address, service.instance_id)
            if service is self._service:
                await service.set_joined(joined or self._can_work)

    async def drain(self) -> None:
        """Sends new prompts to other replicas, or refuses them with 429. Those in flight get `drain_s` to finish."""
        await self._tasks.close()
        self._tasks.spawn(self._keep_handing_over())
        await asyncio.gather(self._prompts.drain(), self._hand_over())
        await self._tasks.close()

    async def stop(self, reason: str | None = None) -> None:
        if self._is_serving:
            await self.drain()
            await self._stand_down()
            while self._retired:
                with suppress(nats_errors.Error, TimeoutError):
                    await asyncio.wait_for(self._retired.pop().stop(), FAREWELL_S)
            if self._stop_listening:
                await self._stop_listening()
            await self._prompts.stop()
            self._is_serving = False
        await super().stop(reason)

    def _claim(self) -> Claim:
        if self.options.session:
            return Claim(self._service.instance_id if self._service else "", self._since, self._can_work)
        return Claim(*self._store, self._can_work)

    async def _set_serving(self, is_serving: bool) -> None:
        if not is_serving:
            await self._stand_down()
        if self._jobs:
            await self._jobs.set_serving(is_serving)
        if is_serving:
            await self._serve()

    async def _serve(self) -> None:
        prompts, self._since = self._prompts, time.time()
        store = {"store": self._store[0], "store_created": self._store[1]} if self._jobs else {}
        agent, owner, session = self.options.address.split(".")
        service = Service(
            agent=agent,
            owner=owner,
            session_name=session,
            nc=self._nc,
            description=self._description,
            max_payload=size_as_text(prompts.max_payload),
            heartbeat_interval_s=HEARTBEAT_S,
            heartbeat_extras=lambda: {"serving_since": self._since, **store, **self._load(), **self._health()},
            extra_metadata=self._metadata,
            max_concurrent_prompts=sys.maxsize,  # past it the SDK makes callers wait in silence; we refuse them
            min_sender_trust="signed" if prompts.listed else "any",
        )
        service.serve_with(prompts.serve)
        await service.start()
        self._service = service
        await self.set_can_work(self._can_work)
        log.info("serving %s", self.subject)

    def _load(self) -> dict[str, object]:
        slots, is_draining = self._prompts.slots, self._prompts.work.draining
        load = {"runs": slots.taken, "queued": slots.waiting, "max_runs": self.options.max_runs}
        return {**load, "draining": is_draining, "can_work": self._can_work and not is_draining}

    async def _hand_over(self) -> None:
        if self._service and await has_working_replica(self._nc, self.options.address, self._service.instance_id):
            await self._stand_down()

    async def _keep_handing_over(self) -> None:
        """Keeps looking for a replica, since a host that stood by takes over once it sees this one drain."""
        while self._service:
            await asyncio.sleep(HAND_OVER_EVERY_S)
            await self._hand_over()

    async def _stand_down(self) -> None:
        if service := self._service:
            self._service = None
            self._retired.append(service)
            with suppress(TimeoutError):
                await asyncio.wait_for(service.leave(), FAREWELL_S)
