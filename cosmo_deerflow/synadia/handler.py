"""Takes each prompt in: its checks, its slot, and how it ends, whatever happens."""

import asyncio
import logging
from contextlib import suppress

from nats import errors as nats_errors
from nats.aio.client import Client
from synadia_ai.agent_service import PromptStream
from synadia_ai.agents import Envelope, VerifiedSender

from cosmo_deerflow.concurrency import FAREWELL_S, InFlight, Limiter, shut_down
from cosmo_deerflow.errors import BadInput, BridgeError, Overloaded, PartLost, ShuttingDown
from cosmo_deerflow.settings.agent import AgentSettings
from cosmo_deerflow.synadia.chunks import ChunkWriter
from cosmo_deerflow.synadia.driver import Route, TaskDriver, checked_files
from cosmo_deerflow.synadia.reply import CallerGone, Replies, Reply
from cosmo_deerflow.synadia.service import reply_subject
from cosmo_deerflow.synadia.translator import Translator
from cosmo_deerflow.synapse.context import CALLER_GONE, VIA, SynadiaMeta
from cosmo_deerflow.synapse.queue import SignalQueue

log = logging.getLogger(__name__)

MAX_VIA = 16
FILE_HEADROOM_BYTES = 2048  # for a file's name and the JSON round it


class PromptHandler:
    def __init__(self, nc: Client, route: Route, options: AgentSettings, translator: Translator) -> None:
        self.traces: dict[str, SignalQueue] = {}
        self._route = route
        self._options = options
        self._address = options.address
        self._translator = translator
        self._replies = Replies(nc, options.caller_grace_s)
        self._slots = Limiter(options.max_runs, options.max_queue)
        self._work = InFlight()

    async def start(self) -> None:
        await self._replies.start()

    async def drain(self) -> None:
        self._slots.close()
        await self._work.drain(self._options.drain_s)

    async def stop(self) -> None:
        await self._replies.stop()

    def load(self) -> dict[str, object]:
        slots = self._slots
        return {
            "runs": slots.taken,
            "queued": slots.waiting,
            "max_runs": slots.size,
            "draining": self._work.draining,
        }

    async def serve(self, envelope: Envelope, stream: PromptStream) -> None:
        """Never raises but to be cancelled, and never returns without having sent a summary or an error:
        the SDK ends every stream as a success."""
        with self._replies.open(reply_subject(stream)) as reply:
            outlet, trace = ChunkWriter(reply, self._translator, self._options.tool_outputs), SignalQueue()
            self.traces[trace.id] = trace
            try:
                async with self._work.limited(None):
                    await self._answer(envelope, stream, reply, outlet, trace)
                return
            except BridgeError as error:
                failure = error
            except asyncio.CancelledError:
                await reply.fail(shut_down())
                raise
            except Exception as error:
                log.exception("a prompt failed")
                failure = BridgeError(f"The host failed with {type(error).__name__}: see its log")
            finally:
                del self.traces[trace.id]
            await self._give_up(failure, reply, outlet.handle, trace)

    async def _answer(
        self, envelope: Envelope, stream: PromptStream, reply: Reply, outlet: ChunkWriter, trace: SignalQueue
    ) -> None:
        if not envelope.prompt.strip():
            raise BadInput("The prompt is empty")
        fields = envelope.extras
        caller = SynadiaMeta(
            sender=stream.sender.id.user if isinstance(stream.sender, VerifiedSender) else None,
            private=not (self._options.session or self._options.shared_memory),
            stream=fields.get("stream") is not False,
            max_file_bytes=max((reply.room - FILE_HEADROOM_BYTES) * 3 // 4, 1),
            via=self._via(fields.get(VIA)),
        )
        files = checked_files(envelope)
        input = self._translator.translate(envelope.prompt, fields)
        if isinstance(input, str):
            await outlet.output({"response": input})
        else:
            await self._await_slot(reply)
            try:
                await TaskDriver(self._route, trace, reply, outlet, caller).run(input | files)
            finally:
                self._slots.release()
        await outlet.finish()

    def _via(self, sent: object) -> list[str]:
        via = [str(step)[:200] for step in sent[:MAX_VIA]] if isinstance(sent, list) else []
        if len(via) == MAX_VIA or any(step == self._address or step in self.traces for step in via):
            raise BadInput(f"Refused a loop: this prompt has already passed through {self._address}")
        return [*via, self._address]

    async def _await_slot(self, reply: Reply) -> None:
        async def wait(granted: asyncio.Future[bool]) -> None:
            await reply.status("queued")
            while not (await asyncio.wait([granted], timeout=reply.tick_s))[0]:
                await reply.keep_alive()

        await self._slots.acquire(wait)

    async def _give_up(self, error: BridgeError, reply: Reply, handle: str, trace: SignalQueue) -> None:
        """Stops what the Neuron may still be doing, unless the caller can come back for it."""
        how = self._translator.how_to_resume(handle) if handle else ""
        cut_off = isinstance(error, PartLost | ShuttingDown)
        if handle not in error.message and (cut_off or trace.is_asking or error.code == Overloaded.code):
            error.then(how)
        try:
            if trace.is_open and not (cut_off and handle):
                await self._stop(trace, CALLER_GONE if isinstance(error, CallerGone) else error.code.lower())
            if not (self._work.draining or isinstance(error, CallerGone)):
                await reply.await_return()
        finally:
            await reply.fail(error)

    async def _stop(self, trace: SignalQueue, reason: str) -> None:
        with suppress(TimeoutError, RuntimeError, OSError, nats_errors.Error):  # the Synapse is away
            await asyncio.wait_for(self._route.dendrite.emit_stop(trace_id=trace.id, reason=reason), FAREWELL_S)
