"""The seam between the client and the wire that it speaks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar, cast

from pydantic_core import PydanticSerializationError, to_json

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.client.uploads import Upload
from cosmo_deerflow.errors import BadInput, BridgeError
from cosmo_deerflow.model.events import Event, RunStarted
from cosmo_deerflow.model.requests import Request, RunRequest
from cosmo_deerflow.model.results import Answer, Detached, Result
from cosmo_deerflow.synapse.driver import read_ending
from cosmo_deerflow.synapse.inputs import read_request, write_request
from cosmo_deerflow.synapse.signals import Ending

R = TypeVar("R")
Q = TypeVar("Q", bound=Request)
OnEvent = Callable[[Event], None]
WITHDRAW_S = 3.0


class Transport(Protocol):
    """A connection to DeerFlow's host, over NATS or a Dendrite."""

    async def open(self) -> None:
        """Connects, unless it is connected."""

    async def aclose(self) -> None: ...

    async def call(self, request: Request, on_event: OnEvent, files: Sequence[Upload], withdraws: bool) -> Result:
        """Sends `request` once. A question is a result. Raises only BridgeError.

        With `withdraws`, a call that is cancelled before a prompt's run exists withdraws the prompt. For up to
        WITHDRAW_S it still reports a RunStarted that crossed the withdrawal. A run that exists is left alone.
        """

    async def wire_key(self, key: str) -> tuple[str, str | None]:
        """What stands for `key` in a request, and what stood for it before this caller signed, if anything."""

    async def recover(self) -> bool:
        """Waits until a request may be sent again after a break. Gives False if that is of no use: the connection
        is gone for good, or no host has ever answered on it, which points to a wrong address."""

    async def job_events(self) -> tuple[NatsConnection, str] | None:
        """The connection and subject on which the host would publish job events. A job's id follows the subject."""


def other_loop() -> BadInput:
    return BadInput("This Client is in use in another event loop, and its connection cannot be shared").then(
        "Make a Client in each loop, or use SyncClient, which any thread may call"
    )


def expect(kind: type[R], result: Result) -> R:
    if not isinstance(result, kind):
        raise BridgeError(f"The host's reply is a {type(result).__name__}, where a {kind.__name__} was due")
    return result


def checked(request: Q) -> Q:
    """`request` as the host will read it. Raises the host's BadInput before a key is hashed or a file is sent."""
    input = write_request(request)
    try:
        to_json(input)
    except PydanticSerializationError as error:
        raise BadInput(f"The request is not JSON in UTF-8: {error}") from None
    return cast(Q, read_request(input))


async def follow(
    request: Request,
    next_item: Callable[[], Awaitable[Event | Ending | None]],
    withdraw: Callable[[], Awaitable[None]] | None,
    on_event: OnEvent,
) -> Result:
    """Reads the reply to `request` as `Transport.call` promises."""
    may_start = isinstance(request, RunRequest)
    try:
        while not isinstance(item := await next_item(), Ending):
            may_start &= not isinstance(item, RunStarted)
            if item:
                on_event(item)
    except asyncio.CancelledError:
        if may_start and withdraw:
            with suppress(BridgeError, TimeoutError):
                async with asyncio.timeout(WITHDRAW_S):
                    await withdraw()
                    while not isinstance(item := await next_item(), Ending | RunStarted):
                        pass
                    started = item if isinstance(item, RunStarted) else _started(read_ending(request, item))
                    if started:
                        on_event(started)
        raise
    return read_ending(request, item)


def _started(result: Result) -> RunStarted | None:
    ids = result.ids if isinstance(result, Answer | Detached) else None
    return RunStarted(ids.handle, ids.conversation, ids.job_id) if ids else None
