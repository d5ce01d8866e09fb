"""A Synadia agent as a Neuron. Its open questions live in this process, so run one host for each id."""

import json
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, Unpack

from nats.aio.client import Client
from pydantic import JsonValue, ValidationError
from synadia_ai.agents import Envelope

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.bus.credentials import credentials_for
from cosmo_deerflow.concurrency import BackgroundTasks, InFlight, Limiter
from cosmo_deerflow.errors import (
    BadInput,
    BadSetting,
    BridgeError,
    NotFound,
    PartLost,
    TooLarge,
    Unreachable,
    first_problem,
)
from cosmo_deerflow.model import files
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, FileSoFar, Queued, Retry, Status, Text, ToolCall
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.settings.keywords import SettingKeywords
from cosmo_deerflow.settings.loading import Settings, load_settings
from cosmo_deerflow.synadia.chunks import relayed_error, status_of
from cosmo_deerflow.synadia.finder import AgentFinder
from cosmo_deerflow.synadia.remote import ChunkStream, RemoteAgent, full_address
from cosmo_deerflow.synapse.axon import AxonAndSettingKeywords, StreamingAxon, TextNeuron, split_keywords
from cosmo_deerflow.synapse.context import (
    ORIGIN,
    VIA,
    TaskContext,
    current_context,
    files_note,
    refuse_bare_permission,
    with_context,
)
from cosmo_deerflow.synapse.inputs import PROMPT_SPELLINGS
from cosmo_deerflow.synapse.open_questions import OpenQuestions
from cosmo_deerflow.synapse.outputs import write_error, write_file
from cosmo_deerflow.synapse.policy import ToolGuard
from cosmo_deerflow.synapse.repair import IS_QUESTION, is_repairable, repair_prompt
from cosmo_deerflow.synapse.signals import Asked, Ending, Output, Permission, context_of
from cosmo_deerflow.synapse.sizes import DEV, SizeLimit, stated_limit

MAX_OPEN_QUESTION_CHARS = 128 << 20
_OURS = {*PROMPT_SPELLINGS, "messages", "attachments", "stream", "clarification", "repair", VIA, ORIGIN}


@dataclass(eq=False)
class _Call:
    """One prompt to the agent, across its questions."""

    stream: ChunkStream
    closing: AsyncExitStack
    streams_text: bool
    finalize: bool
    shown: int = 0  # the characters of its text that a chat has seen
    chat: list[JsonValue] = field(default_factory=list)  # the history that the chat's next turn will bring
    # Its latest question's trace, and that question's id or text. In a chat: None, and the session.
    question_name: tuple[str | None, str] = None, ""


class AttachedAgent(TextNeuron):
    """The Synadia agent at `address` as a Neuron. `size` is the Synapse's limit, for when a stock Axon hides it."""

    def __init__(
        self, address: str, settings: Settings, *, nc: Client | None, sign: bool, size: SizeLimit = DEV
    ) -> None:
        full_address(address)
        self.address = address
        self._settings = settings
        signer = credentials_for(self._settings).signer if sign else None
        if sign and not signer:
            raise BadSetting("Signing needs an NKey: set nats_creds, or a nats_context that has creds or an nkey")
        self._nc = nc
        self._connection = NatsConnection(self._settings)
        self._size = size
        self._finder = AgentFinder(self._connect, address, grace_s=settings.run_timeout_s, signer=lambda: signer)
        self._slots = Limiter(self._settings.max_runs, self._settings.max_queue)
        self._work = InFlight()
        self._tasks = BackgroundTasks()
        self._questions = OpenQuestions[_Call, _Call](self._hang_up, max_size=MAX_OPEN_QUESTION_CHARS)

    async def find(self) -> RemoteAgent:
        """Searches for the agent anew. Raises if none answers at the address, or several do."""
        return await self._finder.find()

    async def __call__(self, input: Json, context: list[object] | None = None) -> Json:
        task = current_context(self._size)
        try:
            async with self._work.limited(self._settings.run_timeout_s):
                reply = await self._serve(task, input, context)
            if task.size.room(reply) < 0:
                raise TooLarge(f"The agent's reply is larger than this Synapse carries ({task.size.limit} bytes)")
        except BridgeError as error:
            reply = write_error(error)
        return task.note_reply(reply)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def stopped(self, trace_id: str) -> None:
        for call in self._questions.values():
            if call.question_name[0] == trace_id:
                self._questions.abandon(call)

    async def drain(self) -> None:
        self._slots.close()
        await self._work.drain(self._settings.drain_s)

    async def aclose(self) -> None:
        """Drains and disconnects. Afterwards it can serve again, as when its Dendrite is started a second time."""
        await self.drain()
        self._questions.abandon_all()
        await self._tasks.close(1)
        await self._finder.aclose()
        await self._connection.aclose()
        self._slots.reopen()
        self._work.reopen()

    async def _connect(self) -> Client:
        return self._nc or await self._connection.connect()

    async def _serve(self, task: TaskContext, input: object, context: object) -> Json:
        if not isinstance(input, dict):
            raise BadInput('The input must be an object, such as {"prompt": "..."}')
        refuse_bare_permission(input, "SynadiaAxon")
        if earlier := task.sent_back(input):
            if "clarification" in input or not is_repairable(input, earlier):
                return earlier
            input = _repair_input(input, earlier)
        is_chat = "message" in input and ("history" in input or task.context_ref is not None)
        call, answer = self._answered(task, input, is_chat)
        async with self._slots.hold(lambda _: task.emit([Queued()]), size=len(str(input))):
            if call and answer:
                if not self._questions.remove(call):
                    raise _no_question()
                task.finalize |= call.finalize
                return await self._follow(task, call, input if is_chat else None, answer)
            streams_text = bool(input.get("stream", task.caller and task.caller.stream))
            fields = {name: value for name, value in input.items() if name not in _OURS}
            fields |= {"stream": streams_text, VIA: [*(task.caller.via if task.caller else []), task.trace_id]}
            fields |= task.origin.as_envelope_fields() if task.origin else {}
            envelope = _envelope(_prompt_of(input), input.get("attachments"), fields, context)

            async def prompt(agent: RemoteAgent) -> Json:
                closing = AsyncExitStack()
                stream = await closing.enter_async_context(agent.prompt(envelope))
                call = _Call(stream, closing, streams_text, task.finalize)
                return await self._follow(task, call, input if is_chat else None)

            return await self._finder.call(prompt)

    def _answered(self, task: TaskContext, input: Json, is_chat: bool) -> tuple[_Call | None, Envelope | None]:
        """The call whose question `input` answers, and the answer."""
        if isinstance(answer := input.get("clarification"), dict):
            question_name = task.trace_id, (task.answers or "") if task.asks else str(answer.get("question"))
            for call in (call for call in self._questions.values() if call.question_name == question_name):
                said = answer.get("answer")
                return call, _envelope(said if isinstance(said, str) else json.dumps(said), answer.get("attachments"))
            raise _no_question()
        history = told if isinstance(told := input.get("history"), list) else None
        for call in reversed(self._questions.values()) if is_chat else ():
            # A stock Axon does not show the session, and all who name none share one: the history tells them apart.
            is_same = history is None or (history and call.chat[-len(history) :] == history)
            if call.question_name == (None, task.context_ref or "") and is_same:
                return call, _envelope(input["message"], input.get("attachments"))
        return None, None

    async def _follow(self, task: TaskContext, call: _Call, chat: Json | None, answer: Envelope | None = None) -> Json:
        """Sends `answer`, if there is one, and reads the reply to its end or to its next question."""
        try:
            if answer:
                await call.stream.reply(answer)
            ending = await self._relay(task, call)
            if isinstance(ending, Output):
                return self._output(call, ending, is_chat=chat is not None)
            return self._ask(task, call, ending, chat)
        except BaseException as error:
            self._finder.forget()  # the agent may have changed, or been replaced
            if refusal := call.stream.refusal:
                raise _relayed(refusal) from None
            if not (self._work.draining or isinstance(error, Unreachable | PartLost)):
                await call.stream.withdraw()
            raise
        finally:
            if call not in self._questions:
                await call.closing.aclose()

    async def _relay(self, task: TaskContext, call: _Call) -> Ending:
        guard = ToolGuard(task.max_tool_calls)
        while not isinstance(item := await call.stream.next(), Ending):
            if isinstance(item, ToolCall) and (denial := await guard.denial(item)):
                raise denial
            if not isinstance(item, Text | Retry | FileSoFar):
                await task.emit([Status(call.stream.status)])  # as the agent wrote it
            elif call.streams_text or isinstance(item, FileSoFar):
                await task.emit([item])
        return item

    def _output(self, call: _Call, ending: Output, *, is_chat: bool) -> Json:
        output = ending.value
        assert isinstance(output, dict)
        reader, meta = call.stream.reader, known if isinstance(known := output.get("meta"), dict) else {}
        listed = some if isinstance(some := meta.get("artifacts"), list) else []
        sent = [write_file(file) for file in reader.files]
        # `listed` has the last turn's files, even those too large to send. Earlier turns' files are only in `sent`.
        artifacts = [*sent[: len(sent) - sum(isinstance(one, dict) and "content" in one for one in listed)], *listed]
        if is_chat:
            names = [str(one.get("filename")) for one in artifacts if isinstance(one, dict)]
            text = reader.text[call.shown :].lstrip() if call.shown else str(output["response"])
            output = output | {"response": text + files_note(names)}
        return output | {"meta": meta | {"agent": self.address, "artifacts": artifacts}}

    def _ask(self, task: TaskContext, call: _Call, asked: Asked, chat: Json | None) -> Json:
        query, text = call.stream.query, call.stream.reader.text
        if query is None:
            raise BridgeError("The agent ended its reply with a question that it does not wait for")
        context = context_of(asked)
        if chat is not None:  # a ChatReceptor would show a CLARIFICATION as raw JSON
            names = [attachment.filename for attachment in query.attachments or []]
            shown = MESSAGE_SEPARATOR.join(filter(None, [text[call.shown :].strip(), query.prompt])) + files_note(names)
            turn: list[JsonValue] = [
                {"role": "user", "content": chat["message"]},
                {"role": "assistant", "content": shown},
            ]
            call.shown, call.chat = len(text), (told if isinstance(told := chat.get("history"), list) else []) + turn
            self._keep_open(call, (None, task.context_ref or ""))
            meta: Json = {"agent": self.address, "artifacts": context.get("attachments", []), IS_QUESTION: True}
            return {"response": shown, "meta": meta}
        context = {
            "response": text[-2000:],
            "attachments": context.get("attachments", []),
            "response_schema": {"type": "string", "minLength": 1},
            **({"permission": asked.payload} if isinstance(asked, Permission) else {}),
        }
        self._keep_open(call, (task.trace_id, task.asks or query.prompt))
        return {"__clarification__": True, "question": query.prompt, "context": context}

    def _keep_open(self, call: _Call, question_name: tuple[str | None, str]) -> None:
        call.question_name = question_name
        size = call.stream.reader.size + len(str(call.chat))
        self._questions.add(call, call, size=size, timeout_s=self._settings.query_timeout_s)

    def _hang_up(self, call: _Call) -> None:
        self._tasks.spawn(call.closing.aclose())


class SynadiaNeuron(AttachedAgent):
    """The Synadia agent at `address` (`AGENT.OWNER.NAME`), as the `neuron_fn` of a stock Axon.

    Uses `nc`, or connects as the settings say. With `sign`, every request is signed with the settings' NKey, so
    the agent takes all our callers for one sender. `max_signal_bytes` is as for DeerFlowNeuron.
    """

    def __init__(
        self,
        address: str,
        *,
        nc: Client | None = None,
        sign: bool = False,
        max_signal_bytes: int | None = None,
        config_file: str | Path | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        loaded = load_settings(settings, config_file)
        super().__init__(address, loaded, nc=nc, sign=sign, size=stated_limit(max_signal_bytes))


class SynadiaAxon(StreamingAxon):
    """A SynadiaNeuron with progress signals and concurrent TASKs. Keywords are as for DeerFlowAxon."""

    def __init__(
        self,
        address: str,
        *,
        neuron_id: str,
        nc: Client | None = None,
        sign: bool = False,
        config_file: str | Path | None = None,
        **keywords: Unpack[AxonAndSettingKeywords],
    ) -> None:
        axon, settings = split_keywords(keywords)
        self.neuron = SynadiaNeuron(address, nc=nc, sign=sign, config_file=config_file, **settings)
        super().__init__(neuron_id=neuron_id, neuron=self.neuron, **axon)


def _no_question() -> NotFound:
    return NotFound("No such question: it was answered, it expired, or another host asked it")


def _relayed(error: BridgeError) -> BridgeError:
    """The agent's own error, with a SYNADIA_ code that shows where it came from."""
    if error.wire_code.startswith("SYNADIA_"):
        return error
    relayed = relayed_error(status_of(error), error.message)
    relayed.recoverable, relayed.handle = error.recoverable, error.handle
    relayed.conversation, relayed.usage = error.conversation, error.usage
    return relayed


def _envelope(text: object, attachments: object, fields: Json | None = None, context: object = None) -> Envelope:
    try:
        envelope = Envelope.model_validate({**(fields or {}), "prompt": text, "attachments": attachments or None})
    except ValidationError as error:
        raise BadInput(f"Bad input: {first_problem(error)}") from None
    if not envelope.prompt.strip():
        raise BadInput("The prompt is empty")
    for attachment in envelope.attachments or []:
        files.decoded(attachment.filename, attachment.content)
    return envelope.model_copy(update={"prompt": with_context(envelope.prompt, context)})


def _prompt_of(input: Json) -> JsonValue:
    match input.get("messages"):
        case [{"content": only}]:
            told = only
        case [*several]:
            lines = (
                f"{one.get('role')}: {one.get('content')}" if isinstance(one, dict) else str(one) for one in several
            )
            told = MESSAGE_SEPARATOR.join(lines)
        case _:
            told = ""
    return next((input[name] for name in PROMPT_SPELLINGS if input.get(name)), told)


def _repair_input(input: Json, earlier: Json) -> Json:
    """The input that asks for a better answer. An agent that named no conversation is told the whole exchange."""
    if "repair" not in input:  # the Axon's own `repairs` hook has made the input
        return input
    rest = {name: value for name, value in input.items() if name not in (*PROMPT_SPELLINGS, "messages", "key")}
    reason, meta = repair_prompt(input["repair"]), earlier.get("meta")
    if isinstance(meta, dict) and meta.get("conversation"):
        return rest | {"prompt": reason, "conversation": meta["conversation"], "attachments": None}
    return rest | {"prompt": f"{_prompt_of(input)}\n\nYour answer was:\n\n{earlier['response']}\n\n{reason}"}
