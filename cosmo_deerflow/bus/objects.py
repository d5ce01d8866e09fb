"""Uploads above the message limit, which callers leave in a NATS Object Store bucket."""

import asyncio
import base64
import hashlib
import json
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import IO

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js import errors as js_errors
from nats.js.api import ObjectInfo, ObjectStoreConfig
from nats.js.object_store import ObjectStore

from cosmo_deerflow.bus import streams
from cosmo_deerflow.errors import BadInput, BadSetting, Unreachable, quoted

log = logging.getLogger(__name__)

# Anyone in the account can list a bucket, so what a failed prompt leaves there must expire.
TTL_S = 3600
MAX_OBJECT_BYTES = 1 << 30
MAX_BUCKET_BYTES = 4 << 30  # where the account requires a limit
FETCH_TIMEOUT_S = 300
CHUNK_BYTES = 512 << 10
ACK_TIMEOUT_S = 5
SLOWEST_BYTES_PER_S = 32_000  # of a caller's uplink


class Bucket:
    """An Object Store bucket, in which callers put files and from which hosts take them."""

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
                return await streams.create(jetstream, self._make, MAX_BUCKET_BYTES)
        except (js_errors.BadRequestError, js_errors.ServerError) as error:
            raise BadSetting(f"object_store: NATS refuses the bucket {self.name}: {error.description}") from None
        except nats_errors.Error as error:
            raise BadSetting(
                f"object_store: cannot open the bucket {self.name}; NATS needs JetStream (nats-server -js)"
            ) from error

    async def _make(self, jetstream: JetStreamContext, replicas: int, max_bytes: int | None) -> ObjectStore:
        config = ObjectStoreConfig(ttl=TTL_S, replicas=replicas, max_bytes=max_bytes)
        return await jetstream.create_object_store(self.name, config)

    async def put(self, file: IO[bytes]) -> str:
        """Stores `file` under a random name, and returns that.

        nats-py's `put` also reads the bucket. This only publishes, so callers need no right to see what others put.
        """
        nc = await self._connection()
        jetstream, name, chunks = nc.jetstream(), secrets.token_hex(16), secrets.token_hex(11)
        digest, size, count = hashlib.sha256(), 0, 0
        try:
            while chunk := await asyncio.to_thread(file.read, min(CHUNK_BYTES, nc.max_payload // 2)):
                timeout_s = ACK_TIMEOUT_S + len(chunk) / SLOWEST_BYTES_PER_S
                await jetstream.publish(f"$O.{self.name}.C.{chunks}", chunk, timeout_s)
                digest.update(chunk)
                size, count = size + len(chunk), count + 1
            sha256 = f"SHA-256={base64.urlsafe_b64encode(digest.digest()).decode()}"
            info = ObjectInfo(name, self.name, chunks, size=size, chunks=count, digest=sha256)
            subject = f"$O.{self.name}.M.{base64.urlsafe_b64encode(name.encode()).decode()}"
            await jetstream.publish(subject, json.dumps(info.as_dict()).encode())
        except nats_errors.Error as error:
            raise Unreachable(f"A file could not be put into the NATS bucket {self.name}: {error}") from None
        return name

    async def fetch(self, key: str, into: IO[bytes]) -> None:
        store = await self.open()
        try:
            info = await store.get_info(key)
            if not _is_plain(info, key) or (info.size or 0) > MAX_OBJECT_BYTES:
                raise BadInput(f"The object {quoted(key)} must be a plain object of at most 1 GiB")
            async with asyncio.timeout(FETCH_TIMEOUT_S):
                if await self._copy(info, into) != _sha256_of(info):
                    raise js_errors.DigestMismatchError
        except (js_errors.NotFoundError, js_errors.InvalidObjectNameError) as error:
            raise BadInput(f"The bucket {self.name} has no object {quoted(key)}: upload it first") from error
        except (js_errors.BadObjectMetaError, js_errors.DigestMismatchError, ValueError) as error:
            raise BadInput(f"The object {quoted(key)} is damaged: upload it again") from error
        except (nats_errors.Error, TimeoutError) as error:
            raise Unreachable(f"The object {quoted(key)} could not be read from NATS") from error

    async def _copy(self, info: ObjectInfo, into: IO[bytes]) -> str:
        """Gives the SHA-256 of what it wrote. nats-py's `get` stalls for 250 ms at each flow control message."""
        jetstream, digest = (await self._connection()).jetstream(), hashlib.sha256()
        subject, sequence, size = f"$O.{self.name}.C.{info.nuid}", 0, 0
        with suppress(js_errors.NotFoundError):  # the digest shows that a chunk is missing
            while size < (info.size or 0):
                chunk = await jetstream.get_msg(f"OBJ_{self.name}", sequence + 1, subject, next=True)
                sequence, size = chunk.seq or 0, size + await asyncio.to_thread(into.write, chunk.data or b"")
                digest.update(chunk.data or b"")
        return digest.hexdigest()

    async def digest(self, key: str) -> str | None:
        """The object's SHA-256 in hex, which `fetch` checks. None if there is no such object."""
        try:
            return _sha256_of(await (await self.open()).get_info(key))
        except (js_errors.NotFoundError, js_errors.InvalidObjectNameError, js_errors.BadObjectMetaError, ValueError):
            return None
        except nats_errors.Error as error:
            raise Unreachable(f"The object {quoted(key)} could not be read from NATS") from error

    async def delete(self, key: str) -> None:
        try:
            store = await self.open()
            if _is_plain(await store.get_info(key), key):
                await store.delete(key)
        except (nats_errors.Error, BadSetting):
            log.warning("could not delete an object from the bucket %s; it stays until it expires", self.name)


def _sha256_of(info: ObjectInfo) -> str:
    return base64.urlsafe_b64decode((info.digest or "").partition("=")[2]).hex()


def _is_plain(info: ObjectInfo, key: str) -> bool:
    """Callers write an object's description. A link, another name or a wildcard would reach others' objects."""
    return not info.is_link() and info.name == key and str(info.nuid).isalnum()
