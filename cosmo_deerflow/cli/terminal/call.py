"""One prompt, followed to its end: through its questions, its files, and any loss on the way."""

import asyncio
import itertools
import re
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nats import errors as nats_errors
from synadia_ai.agents import Envelope, Query, ResponseChunk, StatusChunk, encode

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.connection import Peer
from cosmo_deerflow.cli.terminal.downloads import Downloads, SaveFailed
from cosmo_deerflow.cli.terminal.hearing import ChunkReader
from cosmo_deerflow.cli.terminal.interview import interview
from cosmo_deerflow.cli.terminal.output import Output
from cosmo_deerflow.cli.terminal.records import End, Record
from cosmo_deerflow.cli.terminal.uploads import Uploads
from cosmo_deerflow.errors import BadInput, BridgeError, NotFound, Overloaded, PartLost, Unreachable
from cosmo_deerflow.model import questions
from cosmo_deerflow.synadia.client import AgentClient

REFETCH_PAUSES_S = (1, 2, 4, 8)  # long enough, together, for a host to be started again
_PASSING = (PartLost.code, Unreachable.code, NotFound.code, Overloaded.code, "SYNADIA_429")
_REFUSALS = (BadInput.code, "SYNADIA_400")
_OFFER = re.compile(r"/result ([\w-]+)")


@dataclass(frozen=True, slots=True)
class Request:
    """With `result`, the prompt is the answer to that run's question, or empty."""

    prompt: str
    result: str | None
    fields: dict[str, Any]
    files: tuple[Path, ...]
    out_dir: Path


class Call:
    """`settled` is clear from sending what may start a run until we know that run's `handle`."""

    def __init__(self, peer: Peer, request: Request, output: Output) -> None:
        self.peer = peer
        self.handle = request.result
        self.conversation: str | None = None
        self.was_sent = False
        self.is_asking = False
        self.settled = asyncio.Event()
        self.settled.set()
        self._request = request
        self._output = output
        self._uploads = Uploads(peer, request.files, output.doing)
        self._downloads = Downloads(peer.client, request.out_dir, output.show, output.doing)
        self._stream: dict[str, Any] = {} if output.streams else {"stream": False}
        self._numbers = itertools.count()
        # Kept until its run starts: a slow answer may find that the host has stopped waiting for it.
        self._reply: Envelope | None = None
        self._reply_is_shown = False

    async def run(self) -> End:
        try:
            return await self._follow(await self._first_envelope())
        except BridgeError as error:
            refused = error.code in _REFUSALS and (self.conversation is None or self.is_asking)
            resumable = self._is_passing(error) or isinstance(error, SaveFailed)
            return self.end("refused" if refused else "failed", reason=error.message, resumable=resumable)
        finally:
            if self.conversation is None:
                await self._uploads.withdraw()

    async def stop(self) -> str:
        """The host's own word on whether the run stopped."""
        async with aclosing(self.peer.client.prompt(Envelope(prompt=f"/stop {self.handle}"))) as messages:
            return "".join([message.text async for message in messages if isinstance(message, ResponseChunk)])

    def end(self, outcome: records.Outcome, *, resumable: bool = False, **more: Any) -> End:
        resumable = resumable and self.handle is not None
        return End(outcome=outcome, handle=self.handle, conversation=self.conversation, resumable=resumable, **more)

    async def _first_envelope(self) -> Envelope:
        request = self._request
        if not self.peer.is_deerflow and (request.result or {"action", "conversation"} & request.fields.keys()):
            raise BadInput(f"{self.peer.address} is not DeerFlow, so it has no --detach, --result or --continue")
        if request.result is None:
            envelope = await self._uploads.added_to(Envelope(prompt=request.prompt, **request.fields, **self._stream))
            self.settled.clear()
            return envelope
        if request.prompt:
            self._reply = await self._uploads.added_to(Envelope(prompt=request.prompt), is_reply=True)
        return Envelope(prompt=f"/result {self.handle}", **self._stream)

    async def _follow(self, envelope: Envelope) -> End:
        self.was_sent = True
        client = self.peer.opener
        for pause_s in REFETCH_PAUSES_S:
            try:
                return await self._listen(client, envelope)
            except BridgeError as error:
                if not self._is_passing(error):
                    raise
                if offer := _OFFER.search(error.message):
                    self._learn(offer[1])
                self._output.show(records.Refetch(reason=error.message))
                self._output.doing("Fetching the result again")
                await self.peer.link.settled()
                await asyncio.sleep(0 if isinstance(error, PartLost) else pause_s)
            client, envelope = self.peer.client, Envelope(prompt=f"/result {self.handle}", **self._stream)
        return await self._listen(client, envelope)

    def _is_passing(self, error: BridgeError) -> bool:
        """Whether the run itself may be whole, or still going."""
        offered = error.code == "SYNADIA_500" and _OFFER.search(error.message)
        return self.peer.is_deerflow and bool(offered or (self.handle and error.code in _PASSING))

    async def _listen(self, client: AgentClient, envelope: Envelope) -> End:
        hearing = ChunkReader(is_deerflow=self.peer.is_deerflow, message_numbers=self._numbers)
        has_replied = False
        self._output.doing("")
        async with aclosing(client.prompt(envelope)) as messages:
            async for message in messages:
                if isinstance(message, StatusChunk):
                    self._show(hearing.status(message.status))
                    continue
                if isinstance(message, ResponseChunk):
                    self._show(hearing.text(message.text))
                if self._reply is None:
                    for attachment in message.attachments or []:
                        self._downloads.save(self.handle, attachment)
                if isinstance(message, Query):
                    await self._fetch_files(hearing)
                    if has_replied:  # a new question, or the host could not use the reply
                        self._reply = None
                    if not (has_replied := await self._answer(message, hearing)):
                        return self.end("question", resumable=self.peer.is_deerflow)
        hearing.finish()
        if self._reply:
            raise BridgeError("That run has no open question: it asked none, or it was answered already")
        await self._fetch_files(hearing)
        if self.peer.is_deerflow and hearing.answer == self.handle:
            return self.end("detached", resumable=True)
        return self.end("answer", answer=hearing.answer, usage=hearing.usage)

    def _show(self, heard: list[Record]) -> None:
        """While a reply waits to be used, what comes is the earlier run over again."""
        for record in heard:
            if isinstance(record, records.Run) and self.peer.is_deerflow:
                self._learn(record.handle)
                self.conversation = record.conversation
            if self._reply is None or isinstance(record, records.Run | records.Queued):
                self._output.show(record)

    def _learn(self, handle: str) -> None:
        if handle != self.handle:
            self.handle, self._reply, self.is_asking = handle, None, False
            self.settled.set()

    async def _fetch_files(self, hearing: ChunkReader) -> None:
        names, hearing.announced = hearing.announced, []
        for name in names if self._reply is None else []:
            await self._downloads.fetch(self.handle, name)

    async def _answer(self, query: Query, hearing: ChunkReader) -> bool:
        """False if the question is left open."""
        question = hearing.question(query.prompt)
        self.is_asking = True
        self.settled.set()
        if self._reply is None:
            self._output.show(records.Question.of(question))
            typed = await interview(question, self._output.console) if self._output.is_interactive else None
            if typed is None:
                return False
            self._reply = Envelope(prompt=typed)
            self._output.show(records.Reply(text=typed))
        elif not self._reply_is_shown:
            questions.read_answer(question, self._reply.prompt, numbered=True)
            self._output.show(records.Question.of(question))
            self._output.show(records.Reply(text=self._reply.prompt))
        self._reply_is_shown = True
        if len(encode(self._reply)) > self.peer.max_payload:
            raise BadInput(f"The answer is too large: max_payload is {self.peer.max_payload} bytes")
        self.settled.clear()
        try:
            await query.reply(self._reply)
        except nats_errors.Error as error:
            raise Unreachable(f"The answer could not be sent: {error}") from None
        if not self.peer.is_deerflow:  # no `run` status will say that it was used
            self._reply = None
        return True
