"""One prompt from a Synadia caller: its checks, its slot, its TASKs and questions, and how it ends."""

import asyncio
import logging
import time
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from nats.aio.client import Client
from pydantic import JsonValue
from synadia_ai.agents import Envelope, ProtocolError, decode

from cosmo_deerflow.concurrency import InFlight, Limiter, Shutdown, Ticket, draining, shut_down, timed_out
from cosmo_deerflow.errors import BadInput, BridgeError, Forbidden, Overloaded, PartLost, ShuttingDown, TimedOut
from cosmo_deerflow.model import files, questions
from cosmo_deerflow.model.events import Queued, RunStarted
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.settings.agent import AgentSettings, size_as_text, size_in_bytes
from cosmo_deerflow.synadia.chunks import ACK, ChunkWriter, Frame, question_of
from cosmo_deerflow.synadia.commands import INPUT, Translator
from cosmo_deerflow.synadia.sdk import IncomingPrompt
from cosmo_deerflow.synadia.stream import CallerGone, ReplyStream, ReplyStreams
from cosmo_deerflow.synapse.context import CALLER_GONE, CONFIRM_CALLER, VIA, Origin, SynadiaMeta
from cosmo_deerflow.synapse.driver import NeuronClient, TaskDriver, TraceState
from cosmo_deerflow.synapse.open_questions import OpenQuestions
from cosmo_deerflow.synapse.signals import Asked, Ending, Output, Permission, context_of

log = logging.getLogger(__name__)

MAX_VIA = 16
MAX_QUESTIONS = 100  # that one prompt may lead to
MAX_TRIES = 3  # how often a question is asked until its reply can be used
MAX_ERRANDS = 256
# A Neuron in this process has its own limits, which are the ones that callers should meet. Ours lie beyond
# them, to leave room for those who only follow a job, and so that the side that cancels a run reports it.
SPARE_PROMPTS, SPARE_S, SPARE_DRAIN_S = 4096, 300, 0.2


def _time_out_early(stream: ReplyStream) -> None:
    stream.interrupt(TimedOut("The question timed out early: too many others wait for a reply"))


class PromptHandler:
    """Serves an adapter's prompts within its limits. `on_failure` gets the caller's label and the error's code."""

    def __init__(self, nc: Client, neuron: NeuronClient, settings: AgentSettings, translator: Translator) -> None:
        self.nc = nc
        self.neuron = neuron
        self.settings = settings
        self.translator = translator
        self.on_failure: list[Callable[[str, str], None]] = []
        self.names = settings.caller_names
        self.listed = settings.identities
        runs, queue = settings.max_runs, settings.max_queue
        self.slots = Limiter(runs + queue + SPARE_PROMPTS, 1024, "prompts") if neuron.is_local else Limiter(runs, queue)
        self.errands = Limiter(MAX_ERRANDS, SPARE_PROMPTS, "requests")
        self.questions = OpenQuestions[ReplyStream, ReplyStream](_time_out_early)
        self.work = InFlight()
        self._streams = ReplyStreams(nc, settings.caller_grace_s)

    @property
    def max_payload(self) -> int:
        return min(size_in_bytes(self.settings.max_payload or "1GB"), self.nc.max_payload)

    async def start(self) -> None:
        for closed in self.slots, self.errands, self.work:
            closed.reopen()
        await self.neuron.start()
        await self._streams.start()

    async def drain(self) -> None:
        self.slots.close()
        await self.work.drain(self.settings.drain_s + (SPARE_DRAIN_S if self.neuron.is_local else 0))

    async def stop(self) -> None:
        await self._streams.stop()
        await self.neuron.aclose()

    async def serve(self, request: IncomingPrompt) -> None:
        with self._streams.open(request.reply_subject) as stream, self.neuron.open() as task:
            try:
                await PromptExecution(self, stream, task).serve(request)
            finally:
                await stream.end()


class PromptState(Enum):
    """How far a prompt has come."""

    RECEIVED = auto()
    QUEUED = auto()  # nothing has started, here or in the Neuron
    STARTED = auto()


class PromptExecution:
    """Takes one prompt from its request to its last chunk."""

    def __init__(self, handler: PromptHandler, stream: ReplyStream, task: TaskDriver) -> None:
        self._handler = handler
        self._settings = handler.settings
        self._translator = translator = handler.translator
        self._is_local = handler.neuron.is_local
        self._stream = stream
        self._task = task
        self._writer = ChunkWriter(
            handler.nc.max_payload, translator.how_to_fetch, tool_outputs=handler.settings.tool_outputs
        )
        self._state = PromptState.RECEIVED
        self._sender: str | None = None
        self._input: Json = {}  # the next TASK's input, which is dropped here once it is sent
        self._meta: Json = {}
        self._takes_queries = True

    async def serve(self, request: IncomingPrompt) -> None:
        """Sends the whole reply, which always ends in a summary or an error. Raises only CancelledError."""
        try:
            await self._stream.send([Frame(ACK)])
            async with self._handler.work.limited(None) as ticket, self._stream.interruptible():
                if text := await self._read(request):
                    await self._stream.send(self._writer.output({"response": text}))
                else:
                    await self._converse(ticket, request.size)
                await self._stream.confirm()
        except BridgeError as error:
            await self._give_up(error)
        except asyncio.CancelledError:
            await self._stream.fail(*self._writer.error(shut_down()))
            raise
        except Exception as error:
            log.exception("a prompt failed")
            await self._give_up(BridgeError(f"The host failed with {type(error).__name__}: see its log"))

    async def _read(self, request: IncomingPrompt) -> str | None:
        """Checks the request and makes the TASK's input, or returns the text that answers it with no TASK."""
        handler, settings = self._handler, self._settings
        if request.size > handler.max_payload:
            how = self._translator.how_to_send_more()
            raise BadInput(
                f"The request is too large: it exceeds max_payload {size_as_text(handler.max_payload)}. {how}"
            )
        self._sender = sender = await request.sender()
        if handler.listed and sender not in handler.listed:
            raise Forbidden(f"The sender {sender} may not call {settings.address}").then(
                "Ask its operator to list that key, under [callers.NAME] or in allowed_senders"
            )
        self._sender = sender = sender and handler.listed.get(sender, sender)  # a new key counts as the one it replaced
        envelope = request.take_envelope()
        if not envelope.prompt.strip():
            raise BadInput("The prompt is empty")
        fields = envelope.model_extra or {}
        attachments = _checked_files(envelope)
        input = self._translator.translate(envelope.prompt, fields, signed=sender is not None)
        if isinstance(input, str):
            return input
        if attachments and "attachments" in input:
            raise BadInput("Send attachments in the envelope or in the input, and not in both")
        self._input = input | attachments
        self._takes_queries = not (INPUT in fields and self._translator.metadata.get("input") == INPUT)
        self._writer.knows_retry = fields.get("retry") is True or not self._takes_queries
        self._writer.takes_raw = fields.get("raw") is True and not self._takes_queries
        self._writer.bare = bool(input.get("output_schema") is not None or not self._takes_queries)
        self._meta["synadia"] = SynadiaMeta(
            sender=sender,
            private=not (settings.session or settings.shared_memory),
            stream=fields.get("stream") is not False,
            # This leaves room for the file's name.
            max_file_bytes=max((self._writer.room - min(2048, self._writer.room // 2)) * 3 // 4, 1),
            via=self._via(fields.get(VIA)),
        ).model_dump()
        self._meta |= origin.as_meta() if (origin := Origin.in_envelope(fields)) else {}
        return None

    def _via(self, sent: JsonValue) -> list[str]:
        address, traces = self._settings.address, self._handler.neuron.traces
        via = [str(step)[:200] for step in sent[:MAX_VIA]] if isinstance(sent, list) else []
        if len(via) == MAX_VIA or any(step == address or step in traces for step in via):
            raise BadInput(f"Refused a loop: this prompt has already passed through {address}")
        return [*via, address]

    async def _converse(self, ticket: Ticket, size: int) -> None:
        """Runs TASKs until one gives an output. A slot is held only while the Neuron works."""
        handler = self._handler
        slots = handler.errands if self._translator.is_errand(self._input) else handler.slots
        for _ in range(MAX_QUESTIONS + 1):
            async with slots.hold(self._wait_for_slot, owner=self._sender or "", size=size):
                if self._state is PromptState.QUEUED:
                    await self._confirm_caller()
                # At a shutdown a Neuron in this process knows best what became of the prompt, so it speaks first.
                ticket.lasts_until(Shutdown.FAREWELL_OVER if self._is_local else Shutdown.GRACE_OVER)
                ending = await self._run_task()
            if isinstance(ending, Output):
                await self._stream.send(self._writer.output(ending.value, lost_signals=self._task.lost_signals))
                return
            await self._stream.send(self._writer.question(ending))
            if not self._takes_queries:
                await self._stream.send(self._writer.leave_question_open())
                return
            ticket.lasts_until(Shutdown.GRACE_OVER)
            ending = _without_files(ending)
            held = len(str(ending.payload)) + self._writer.size
            handler.questions.add(self._stream, self._stream, owner=self._sender or "", size=held)
            try:
                size = await self._ask(ending)
            finally:
                handler.questions.remove(self._stream)
        raise BridgeError(f"The agent asked more than {MAX_QUESTIONS} questions")

    async def _wait_for_slot(self, granted: asyncio.Future[bool] | None) -> None:
        self._state = PromptState.QUEUED
        await self._stream.send(self._writer.event(Queued()))
        while granted and not (await asyncio.wait([granted], timeout=self._stream.tick_s))[0]:
            await self._keep_alive()

    async def _run_task(self) -> Ending:
        stream, task, timeout_s = self._stream, self._task, self._settings.run_timeout_s
        CONFIRM_CALLER.set(self._confirm_caller)
        self._state = PromptState.STARTED
        await task.send(self._input, self._meta)
        self._input = {}
        until = time.monotonic() + timeout_s + (SPARE_S if self._is_local else 0)
        while (left_s := until - time.monotonic()) > 0:
            item = await task.next(min(stream.tick_s, left_s))
            if isinstance(item, Ending):
                return item
            if item:
                if isinstance(item, Queued | RunStarted):
                    is_waiting = isinstance(item, Queued) and self._writer.handle is None
                    self._state = PromptState.QUEUED if is_waiting else PromptState.STARTED
                await stream.send(self._writer.event(item))
            await self._keep_alive()
        raise timed_out(timeout_s)

    async def _keep_alive(self) -> None:
        if self._state is PromptState.QUEUED and not self._stream.intact:
            await self._confirm_caller()
        await self._stream.keep_alive()

    async def _confirm_caller(self) -> None:
        """Raises if the caller is away. A waiting prompt gets no grace: without a handle, nobody could collect it."""
        if not await self._stream.is_heard():
            raise Overloaded("The caller was away while the prompt waited, so nothing was started: send it again")

    async def _ask(self, asked: Asked) -> int:
        """Makes the follow-up TASK's input, and returns its size. Asks again after a reply that cannot be used."""
        payload, context, question = asked.payload, context_of(asked), question_of(asked)
        text = questions.render(question)
        problem, attachments = "", Json()
        for _ in range(MAX_TRIES):
            query = partial(self._writer.query, problem + text, context.get("attachments"))
            data = await self._stream.ask(query, self._settings.query_timeout_s)
            try:
                envelope = _as_envelope(data)
                attachments = _checked_files(envelope) or attachments
                said = "(see the attached files)" if attachments and not envelope.prompt.strip() else envelope.prompt
                if isinstance(asked, Permission):
                    granted = said.strip().rstrip(".!").casefold() in questions.YES
                    self._input = {"permission": {"action": payload.get("action"), "granted": granted}}
                else:
                    answer = {"answer": questions.read_answer(question, said, numbered=True)} | attachments
                    ids = {name: context[name] for name in ("handle", "run_id") if name in context}
                    self._input = {"clarification": {"question": payload.get("question")} | answer | ids}
                return len(data)
            except BadInput as error:
                problem = f"{error}.\n\n"
        raise BadInput(f"No usable reply in {MAX_TRIES} tries. {problem}")

    async def _give_up(self, error: BridgeError) -> None:
        """Stops what the Neuron may still be doing, unless the caller can come back for it."""
        handle, state, self._input = self._writer.handle, self._task.state, {}
        if isinstance(error, ShuttingDown) and self._state is not PromptState.STARTED and not handle:
            error = draining()
        if not (self._is_local and state is TraceState.FAILED):  # a Neuron in this process reports its own failures
            self._report(error)
        cut_off = isinstance(error, PartLost | ShuttingDown)
        if (
            handle
            and handle not in error.message
            and (cut_off or state is TraceState.ASKING or isinstance(error, Overloaded))
        ):
            error.then(self._translator.how_to_resume(handle))
        try:
            if state in (TraceState.WORKING, TraceState.ASKING) and not (cut_off and handle):
                await self._task.stop(CALLER_GONE if isinstance(error, CallerGone) else error.code.lower())
            if not (self._handler.work.draining or isinstance(error, CallerGone)):
                await self._stream.await_return()
        finally:
            await self._stream.fail(*self._writer.error(error))

    def _report(self, error: BridgeError) -> None:
        caller = self._handler.names.get(self._sender or "", "signed" if self._sender else "unsigned")
        # A Neuron's own message may quote the prompt, or hold a handle.
        cause = "" if self._task.state is TraceState.FAILED or isinstance(error, BadInput) else f": {error.cause}"
        log.warning("prompt trace=%s outcome=%s caller=%s%s", self._task.trace_id, error.code.lower(), caller, cause)
        for hook in self._handler.on_failure:
            hook(caller, error.code)


def _checked_files(envelope: Envelope) -> Json:
    """The envelope's attachments as part of a TASK's input. The SDK checks neither names nor base64."""
    for attachment in envelope.attachments or []:
        files.decoded(attachment.filename, attachment.content)
    return {"attachments": [one.model_dump() for one in envelope.attachments]} if envelope.attachments else {}


def _without_files(asked: Asked) -> Asked:
    """The question without the job's files, which have been sent and need not be held while it waits."""
    if "artifacts" in (context := context_of(asked)):
        return type(asked)(asked.payload | {"context": context | {"artifacts": []}})
    return asked


def _as_envelope(data: bytes) -> Envelope:
    """A reply as an envelope. A form's bare JSON object is no envelope, so it becomes the reply's text."""
    try:
        return decode(data)
    except ProtocolError:
        try:
            return Envelope(prompt=data.decode())
        except UnicodeDecodeError:
            raise BadInput("The reply is not UTF-8 text") from None
