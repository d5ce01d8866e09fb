"""The client's transport to DeerFlow's Neuron, on any Synapse."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress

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
from cosmo_deerflow.synapse.driver import NeuronClient, TraceState
from cosmo_deerflow.synapse.inputs import write_request
from cosmo_deerflow.synapse.signals import Ending
from cosmo_deerflow.synapse.sizes import limit_of, unwrapped

SILENCE_S = 45.0  # three of our Axon's keepalives


@contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except DendriteProtocolError as error:
        raise BadSetting(f"Client.on needs an orchestrator Dendrite: {error}").then(
            'Make the Dendrite without role="worker": it can still host Axons'
        ) from None
    except (OSError, RuntimeError, AssertionError, nats_errors.Error) as error:  # the Synapse is closed
        raise Unreachable(f"The Dendrite's Synapse took no signal: {error}") from None


class DendriteTransport:
    """A Transport that sends TASKs through the caller's Dendrite. It subscribes only while it is open or in use."""

    def __init__(self, dendrite: Dendrite, neuron_id: str, object_store: str | None) -> None:
        self._dendrite = dendrite
        self._neuron_id = neuron_id
        self._object_store = object_store
        self._neuron = NeuronClient(dendrite, neuron_id)
        self._open = AsyncExitStack()
        self._has_answered = False
        self._loop: asyncio.AbstractEventLoop | None = None  # the loop that its Dendrite runs on
        with suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()

    async def open(self) -> None:
        await self._listen(self._open)

    async def aclose(self) -> None:
        await self._open.aclose()

    async def call(self, request: Request, on_event: OnEvent, files: Sequence[Upload], withdraws: bool) -> Result:
        may_repeat = not isinstance(request, RunRequest) or bool(request.key or request.reply)

        async def next_item() -> Event | Ending | None:
            item = await task.next(SILENCE_S)
            self._has_answered = True  # at least to the probe, since `next` raises for an absent Neuron
            # The probe cannot tell a lost TASK from a stock Axon at work, so ask again where that costs nothing.
            if item is None and may_repeat:
                raise Unreachable(f"The Neuron {self._neuron_id} is silent: its TASK was lost, or its host has died")
            return item

        async with AsyncExitStack() as stack:
            if files and isinstance(request, RunRequest):
                fits = inline_bytes(files) <= limit_of(self._dendrite.synapse).room([write_request(request), None])
                with_files = None if fits else stored(request, files, self._bucket())
                request = await stack.enter_async_context(with_files) if with_files else attached(request, files)
            await self._listen(stack)
            task = stack.enter_context(self._neuron.open())
            with _sending():
                await self._neuron.until_back()
                await task.send(write_request(request))
            try:
                return await follow(request, next_item, task.stop if withdraws else None, on_event)
            finally:
                self._has_answered |= task.state is not TraceState.WORKING

    async def wire_key(self, key: str) -> tuple[str, None]:
        return key, None

    async def recover(self) -> bool:
        return self._has_answered

    async def job_events(self) -> None:
        return None

    async def _listen(self, stack: AsyncExitStack) -> None:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise BadInput("This Client's Dendrite belongs to another event loop: use a Dendrite of this one")
        with _sending():
            await stack.enter_async_context(self._neuron.listening())

    def _bucket(self) -> Bucket:
        nc = privates.nats_client(unwrapped(self._dendrite.synapse))
        if not (nc and self._object_store):
            limit = limit_of(self._dendrite.synapse).limit
            raise BadInput(f"The files are too large: a signal on this Synapse holds {limit} bytes").then(
                "Larger ones need a NATS Synapse, a host with object_store, and Client.on(..., object_store=BUCKET)"
            )

        async def connection() -> Client:
            return nc

        return Bucket(self._object_store, connection)
