"""A prompt's files: attached if they fit one message, else left in the host's Object Store bucket."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from nats import errors as nats_errors
from nats.js.api import ObjectMeta, ObjectMetaOptions
from synadia_ai.agents import Attachment, Envelope, encode

from cosmo_deerflow.bus.objects import MAX_OBJECT_BYTES, Bucket
from cosmo_deerflow.cli.terminal.connection import Peer
from cosmo_deerflow.errors import BadInput, BridgeError, Unreachable
from cosmo_deerflow.settings.agent import size_as_text

HEADER_BYTES = 1024  # a signature counts toward the limit
CHUNK_BYTES = 128 << 10


class Uploads:
    def __init__(self, peer: Peer, paths: Sequence[Path], doing: Callable[[str], None]) -> None:
        self._peer = peer
        self._paths = paths
        self._doing = doing
        name = peer.agent.metadata.get("object_store") if peer.is_deerflow else None
        self._bucket = Bucket(name, peer.link.connect) if name else None
        self._stored: list[str] = []

    async def added_to(self, envelope: Envelope, *, is_reply: bool = False) -> Envelope:
        if not self._paths:
            return envelope
        try:
            if self._fit(envelope):
                return envelope.model_copy(update={"attachments": list(map(Attachment.from_path, self._paths))})
            if self._bucket is None or is_reply:  # a reply to a query carries no `objects`
                raise self._refusal()
            return envelope.model_copy(update={"objects": await self._store(self._bucket)})
        except nats_errors.Error as error:
            raise Unreachable(f"The files could not be put into the NATS Object Store: {error}") from None
        except OSError as error:
            raise BadInput(f"{error.filename} cannot be read: {error.strerror}") from None

    async def withdraw(self) -> None:
        """For when no run started. The host deletes what a run has used."""
        while self._bucket and self._stored:
            await self._bucket.delete(self._stored.pop())

    def _fit(self, envelope: Envelope) -> bool:
        empty = [Attachment(filename=path.name, content="") for path in self._paths]
        content_bytes = sum((path.stat().st_size + 2) // 3 * 4 for path in self._paths)
        rest_bytes = len(encode(envelope.model_copy(update={"attachments": empty})))
        return content_bytes + rest_bytes + HEADER_BYTES <= self._peer.max_payload

    def _refusal(self) -> BridgeError:
        limit = self._peer.max_payload
        error = BadInput(
            f"The files are too large: {self._peer.address} takes requests up to max_payload {size_as_text(limit)}, "
            f"which is about {limit * 3 // 4 >> 10} KiB of files"
        )
        if self._bucket:
            return error.then("Answer with --continue in place of --result, which can send larger ones")
        if self._peer.is_deerflow:
            return error.then("For larger files its operator must set object_store (start --object-store BUCKET)")
        return error.then("Send smaller ones")

    async def _store(self, bucket: Bucket) -> list[dict[str, str]]:
        for path in self._paths:
            if path.stat().st_size > MAX_OBJECT_BYTES:
                raise BadInput(f"{path} is too large: the limit for one file is {size_as_text(MAX_OBJECT_BYTES)}")
        store = await bucket.open()
        options = ObjectMetaOptions(max_chunk_size=min(CHUNK_BYTES, self._peer.link.nc.max_payload - HEADER_BYTES))
        for path in self._paths:
            self._doing(f"Uploading {path.name}")
            key = secrets.token_hex(16)
            with path.open("rb") as file:
                await store.put(key, file, ObjectMeta(options=options))
            self._stored.append(key)
        return [{"filename": path.name, "object": key} for path, key in zip(self._paths, self._stored, strict=True)]
