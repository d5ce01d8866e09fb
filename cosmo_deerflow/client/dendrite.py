"""The way to DeerFlow's Neuron, on any Synapse."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from cosmonapse import Dendrite
from cosmonapse.dendrite import DendriteProtocolError
from nats import errors as nats_errors
from nats.aio.client import Client

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.client.transport import OnEvent, follow
from cosmo_deerflow.client.uploads import Upload, attached, inline_bytes, stored
from cosmo_deerflow.errors import BadInput, BadSetting, Unreachable
from cosmo_deerflow.model.events import Event
from cosmo_deerflow.model.requests import Request, RunRequest
from cosmo_deerflow.model.results import Result
from cosmo_deerflow.synapse import privates
from cosmo_deerflow.synapse.concurrent import ConcurrentSynapse
from cosmo_deerflow.synapse.driver import NeuronClient, TraceState
from cosmo_deerflow.synapse.inputs import write_request
from cosmo_deerflow.synapse.sizes import limit_of


class DendriteTransport:
    """TASKs through the caller's Dendrite. It subscribes at its first call, and until `aclose`."""

    def __init__(self, dendrite: Dendrite, neuron_id: str, object_store: str | None) -> None:
        self._dendrite = dendrite
        self._neuron_id = neuron_id
        self._object_store = object_store
        self._neuron: NeuronClient | None = None
        self._opening = asyncio.Lock()
        self._has_answered = False

    async def open(self) -> None:
        await self._opened()

    async def aclose(self) -> None:
        neuron, self._neuron = self._neuron, None
        if neuron:
            await neuron.aclose()

    async def call(self, request: Request, on_event: OnEvent, files: Sequence[Upload] = ()) -> Result:
        def heard(event: Event) -> None:
            self._has_answered = True
            on_event(event)

        async with AsyncExitStack() as stack:
            if files and isinstance(request, RunRequest):
                fits = inline_bytes(files) <= limit_of(self._dendrite.synapse).room([write_request(request), None])
                with_files = None if fits else stored(request, files, self._bucket())
                request = await stack.enter_async_context(with_files) if with_files else attached(request, files)
            task = stack.enter_context((await self._opened()).open())
            try:
                await task.send(write_request(request))
            except DendriteProtocolError as error:
                raise BadSetting(f"Client.on needs an orchestrator Dendrite: {error}") from None
            except (OSError, RuntimeError, nats_errors.Error) as error:
                raise Unreachable(f"The Dendrite's Synapse took no TASK: {error}") from None
            try:
                return await follow(request, task.next, task.stop, heard)
            finally:
                self._has_answered |= task.state is not TraceState.WORKING

    async def wire_key(self, key: str) -> tuple[str, None]:
        return key, None

    async def recover(self) -> bool:
        return self._has_answered

    async def job_events(self) -> None:
        return None

    async def _opened(self) -> NeuronClient:
        async with self._opening:
            if self._neuron is None:
                neuron = NeuronClient(self._dendrite, self._neuron_id)
                await neuron.start()
                self._neuron = neuron
        return self._neuron

    def _bucket(self) -> Bucket:
        synapse = self._dendrite.synapse
        nc = privates.nats_client(synapse.inner if isinstance(synapse, ConcurrentSynapse) else synapse)
        if not (nc and self._object_store):
            limit = limit_of(self._dendrite.synapse).limit
            raise BadInput(f"The files are too large: a signal on this Synapse holds {limit} bytes").then(
                "Larger ones need a NATS Synapse, a host with object_store, and Client.on(..., object_store=BUCKET)"
            )

        async def connection() -> Client:
            return nc

        return Bucket(self._object_store, connection)
