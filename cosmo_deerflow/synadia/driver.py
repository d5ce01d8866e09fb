"""One prompt: TASKs out, signals in, and each question put to the caller."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cosmonapse import Dendrite, Directed, Signal, SignalType
from cosmonapse.envelope import task_signal
from synadia_ai.agents import Envelope, ProtocolError, decode

from cosmo_deerflow.concurrency import timed_out
from cosmo_deerflow.errors import BadInput, BridgeError, Forbidden, RunCancelled, Unreachable, error_for
from cosmo_deerflow.model import files as attachments
from cosmo_deerflow.model import questions
from cosmo_deerflow.synadia.chunks import ChunkWriter
from cosmo_deerflow.synadia.reply import Reply
from cosmo_deerflow.synapse.context import SynadiaMeta
from cosmo_deerflow.synapse.liveness import PROBE_EVERY_S, LivenessProbe
from cosmo_deerflow.synapse.progress import KEEPALIVE_S
from cosmo_deerflow.synapse.queue import SignalQueue
from cosmo_deerflow.synapse.signals import to_event
from cosmo_deerflow.synapse.sizes import SizeLimit

MAX_QUESTIONS = 100
MAX_TRIES = 3  # to get a usable reply to one question
_QUESTIONS = {SignalType.CLARIFICATION, SignalType.PERMISSION}
_ENDINGS = {SignalType.AGENT_OUTPUT, SignalType.FINAL, SignalType.ERROR, *_QUESTIONS}


def checked_files(envelope: Envelope) -> dict[str, Any]:
    """The envelope's attachments as part of a TASK's input. The SDK checks neither names nor base64."""
    for attachment in envelope.attachments or []:
        attachments.decoded(attachment.filename, attachment.content)
    return {"attachments": [a.model_dump() for a in envelope.attachments]} if envelope.attachments else {}


@dataclass(frozen=True, slots=True)
class Route:
    """How the adapter reaches its Neuron. One in the same process needs no `watch`."""

    dendrite: Dendrite
    neuron_id: str
    size: SizeLimit
    watch: LivenessProbe | None
    run_timeout_s: float
    query_timeout_s: float


class TaskDriver:
    def __init__(
        self, route: Route, trace: SignalQueue, reply: Reply, outlet: ChunkWriter, caller: SynadiaMeta
    ) -> None:
        self._route = route
        self._trace = trace
        self._reply = reply
        self._outlet = outlet
        self._caller = caller

    async def run(self, input: dict[str, Any]) -> None:
        parent_id = None
        for _ in range(MAX_QUESTIONS + 1):
            ending = await self._task(input, parent_id)
            payload, parent_id = ending.payload, ending.id
            self._trace.is_open = self._trace.is_asking = ending.type in _QUESTIONS
            match ending.type:
                case SignalType.CLARIFICATION:
                    input = {"clarification": await self._clarify(payload)}
                case SignalType.PERMISSION:
                    input = {"permission": await self._permit(payload)}
                case SignalType.ERROR:
                    code = str(payload.get("code") or BridgeError.code)
                    message = str(payload.get("message") or f"The Neuron failed with {code}")
                    raise error_for(code, message, bool(payload.get("recoverable")))
                case _:
                    output = payload.get("output", payload.get("result"))
                    if isinstance(output, dict) and output.get("refused_by") == "policy":
                        raise Forbidden(f"Refused by policy: {output.get('error')}")
                    await self._outlet.output(output)
                    return
        raise BridgeError(f"The agent asked more than {MAX_QUESTIONS} questions")

    async def _task(self, input: dict[str, Any], parent_id: str | None) -> Signal:
        """Sends a TASK, relays its progress, and returns the signal that ends it."""
        route, trace = self._route, self._trace
        meta = {"synadia": self._caller.model_dump()}
        if route.size.room([input, meta]) < 0:
            raise BadInput(f"The request is larger than the Neuron's Synapse carries ({route.size.limit} bytes)")
        task = task_signal(
            trace_id=trace.id,
            parent_id=parent_id,
            directed=Directed(id=route.neuron_id),
            input=input,
            meta=meta,
        )
        trace.is_open, trace.is_asking = True, False
        await route.dendrite.emit(task)
        trace.heard_at = began = time.monotonic()
        next_seq = 0
        tick_s = min(self._reply.tick_s, PROBE_EVERY_S) if route.watch else self._reply.tick_s
        while (left_s := began + route.run_timeout_s - time.monotonic()) > 0:
            signal = await trace.next(min(tick_s, left_s))
            if signal is None:
                await self._check_alive(sends_keepalives=next_seq > 0)
            elif signal.type is SignalType.STOP:
                trace.is_open = False
                raise RunCancelled("The run was stopped by a STOP on the Synapse")
            elif signal.parent_id != task.id:
                pass  # the Neuron's own dealings with others, or a second replica's
            elif signal.type in _ENDINGS:
                return signal
            else:
                if isinstance(seq := signal.meta.get("seq"), int):
                    if seq > next_seq:
                        self._outlet.lost_signals()
                    next_seq = seq + 1
                if event := to_event(signal):
                    await self._outlet.event(event)
            await self._reply.keep_alive()
        raise timed_out(route.run_timeout_s)

    async def _check_alive(self, *, sends_keepalives: bool) -> None:
        if self._route.watch:
            # Our own Axons share their id with replicas, so for them only the keepalives tell.
            await self._route.watch.check(self._trace.heard_at, may_have_replicas=sends_keepalives)
            if sends_keepalives and time.monotonic() - self._trace.heard_at > 3 * KEEPALIVE_S:
                raise Unreachable("The host that was running this prompt has died")

    async def _clarify(self, payload: dict[str, Any]) -> dict[str, Any]:
        question = questions.from_payload(payload)
        context = payload["context"] if isinstance(payload.get("context"), dict) else {}
        await self._outlet.results(context)
        if question.options or question.fields:  # for a client that can do better than show the text
            await self._reply.status("question", {"question": question.question} | questions.structure(question))
        answer, files = await self._ask(
            questions.render(question),
            context.get("attachments") or [],
            lambda text: questions.read_answer(question, text, numbered=True),
        )
        handle = {"handle": context["handle"]} if "handle" in context else {}
        return {"question": payload.get("question"), "answer": answer, **files, **handle}

    async def _permit(self, payload: dict[str, Any]) -> dict[str, Any]:
        details = [f"{key.capitalize()}: {payload[key]}" for key in ("reason", "scope") if payload.get(key)]
        text = "\n".join([f"Permission needed: {payload.get('action')}", *details, "Reply yes to allow it."])
        granted, _ = await self._ask(text, [], lambda reply: reply.strip().rstrip(".!").casefold() in questions.YES)
        return {"action": payload.get("action"), "granted": granted}

    async def _ask(
        self, text: str, sent: list[dict[str, str]], read: Callable[[str], Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Asks again after a reply that cannot be used, and says why."""
        problem = ""
        files: dict[str, Any] = {}
        for _ in range(MAX_TRIES):
            data = await self._reply.ask(f"{problem}\n\n{text}" if problem else text, sent, self._route.query_timeout_s)
            try:
                envelope = _as_envelope(data)
                files = checked_files(envelope) or files
                return read(
                    "(see the attached files)" if files and not envelope.prompt.strip() else envelope.prompt
                ), files
            except BadInput as error:
                problem = f"{error}."
        raise BadInput(f"No usable reply in {MAX_TRIES} tries. {problem}")


def _as_envelope(data: bytes) -> Envelope:
    """A form's JSON object, sent bare, looks like an envelope without a prompt: it is the reply's text."""
    try:
        return decode(data)
    except ProtocolError:
        try:
            return Envelope(prompt=data.decode())
        except UnicodeDecodeError:
            raise BadInput("The reply is not UTF-8 text") from None
