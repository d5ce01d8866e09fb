"""Uploads above the message limit, which callers leave in a NATS Object Store bucket."""

import asyncio
import io
import logging
from collections.abc import Awaitable, Callable
from typing import IO, cast

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.js import errors as js_errors
from nats.js.api import ObjectStoreConfig
from nats.js.object_store import ObjectStore

from cosmo_deerflow.errors import BadInput, BadSetting, Unreachable, quoted

log = logging.getLogger(__name__)

# Anyone in the account can list a bucket, so what a failed prompt leaves there must expire.
TTL_S = 3600
MAX_OBJECT_BYTES = 1 << 30
FETCH_TIMEOUT_S = 300


class Bucket:
    def __init__(self, name: str, connection: Callable[[], Awaitable[Client]]) -> None:
        self.name = name
        self._connection = connection

    async def open(self) -> ObjectStore:
        """The bucket, made if it is missing."""
        jetstream = (await self._connection()).jetstream()
        try:
            try:
                return await jetstream.object_store(self.name)
            except js_errors.BucketNotFoundError:
                return await jetstream.create_object_store(self.name, ObjectStoreConfig(ttl=TTL_S))
        except nats_errors.Error as error:
            raise BadSetting(
                f"object_store: cannot open the bucket {self.name}; NATS needs JetStream (nats-server -js)"
            ) from error

    async def fetch(self, key: str, into: IO[bytes]) -> None:
        store = await self.open()
        try:
            info = await store.get_info(key)
            if info.is_link() or (info.size or 0) > MAX_OBJECT_BYTES:  # a link could reach any other bucket
                raise BadInput(f"The object {quoted(key)} must be a plain object of at most 1 GiB")
            async with asyncio.timeout(FETCH_TIMEOUT_S):
                await store.get(key, cast(io.BufferedIOBase, into))
        except (js_errors.NotFoundError, js_errors.InvalidObjectNameError) as error:
            raise BadInput(f"The bucket {self.name} has no object {quoted(key)}: upload it first") from error
        except (nats_errors.Error, TimeoutError) as error:
            raise Unreachable(f"The object {quoted(key)} could not be read from NATS") from error

    async def delete(self, key: str) -> None:
        try:
            await (await self.open()).delete(key)
        except (nats_errors.Error, BadSetting):
            log.warning("could not delete an object from the bucket %s; it stays until it expires", self.name)
