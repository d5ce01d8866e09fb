"""One subject's part of a JetStream stream, which several hosts' subjects may share."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js import errors as js_errors
from nats.js.api import StreamConfig

from cosmo_deerflow.errors import BadSetting, Overloaded, Unreachable

Connect = Callable[[], Awaitable[Client]]
TIMEOUT_S = 3
CLUSTER_REPLICAS = 3
_STORE_FAILED = 10077  # the stream is at one of its limits
_NEEDS_MAX_BYTES = 10113
MAX_STREAM_BYTES = 256 << 20  # where the account requires a limit
T = TypeVar("T")


async def create(
    jetstream: JetStreamContext, make: Callable[[JetStreamContext, int, int | None], Awaitable[T]], most_bytes: int
) -> T:
    """Calls `make` with a number of replicas and a `max_bytes` that NATS takes. It raises what NATS said last."""

    async def attempt(replicas: int) -> T:
        try:
            return await make(jetstream, replicas, None)
        except js_errors.APIError as error:
            if error.err_code != _NEEDS_MAX_BYTES:
                raise
        # NATS reserves the bytes at once, so leave most of the account to others.
        account = await jetstream.account_info()
        limits = tier.limits if (tier := (account.tiers or {}).get(f"R{replicas}")) else account.limits
        caps = most_bytes, limits.storage_max_stream_bytes, limits.max_storage // (4 * replicas)
        return await make(jetstream, replicas, min(cap for cap in caps if cap > 0))

    try:
        return await attempt(CLUSTER_REPLICAS)
    except js_errors.APIError:  # a single server, or a smaller cluster
        return await attempt(1)


class Stream:
    """A stream that is made when it is missing. One that exists keeps its config, and gains our subjects."""

    def __init__(self, nats: Connect, config: StreamConfig) -> None:
        self.name = str(config.name)
        self._nats = nats
        self._config = config

    async def open(self) -> None:
        jetstream = (await self._nats()).jetstream()
        try:
            try:
                config = (await jetstream.stream_info(self.name)).config
            except js_errors.NotFoundError:
                await create(jetstream, self._make, MAX_STREAM_BYTES)
                return
            if missing := set(self._config.subjects or []).difference(config.subjects or []):
                await jetstream.update_stream(replace(config, subjects=[*(config.subjects or []), *missing]))
        except (js_errors.BadRequestError, js_errors.ServerError) as error:
            raise BadSetting(f"job_queue: NATS refuses the stream {self.name}: {error.description}") from None
        except nats_errors.Error as error:
            raise BadSetting("job_queue needs JetStream, which does not answer: run nats-server with -js") from error

    async def publish(self, subject: str, data: bytes, message_id: str | None = None) -> None:
        async with self._opened() as jetstream:
            headers = {"Nats-Msg-Id": message_id} if message_id else None
            try:
                await jetstream.publish(subject, data, TIMEOUT_S, self.name, headers)
            except js_errors.NoStreamResponseError:
                await self.open()
                await jetstream.publish(subject, data, TIMEOUT_S, self.name, headers)

    async def _make(self, jetstream: JetStreamContext, replicas: int, max_bytes: int | None) -> None:
        await jetstream.add_stream(replace(self._config, num_replicas=replicas, max_bytes=max_bytes))

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[JetStreamContext]:
        try:
            if not (nc := await self._nats()).is_connected:
                raise nats_errors.ConnectionReconnectingError
            yield nc.jetstream()
        except (nats_errors.Error, BadSetting) as error:
            if isinstance(error, js_errors.APIError) and error.err_code == _STORE_FAILED:
                raise Overloaded(f"The stream {self.name} is full: try later") from None
            raise Unreachable(f"JetStream does not answer for the stream {self.name}") from error
