"""An Axon for a Neuron that runs long, reports progress and asks questions."""

import hashlib
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from cosmonapse import Axon, Dendrite, Directed, Signal, SignalType
from cosmonapse.envelope import new_event_id, task_signal
from cosmonapse.glia import Mode
from cosmonapse.synapse.base import Subscription
from pydantic import ValidationError

from cosmo_deerflow.errors import TooLarge
from cosmo_deerflow.synapse.concurrent import ConcurrentSynapse
from cosmo_deerflow.synapse.context import CURRENT, SynadiaMeta, TaskContext
from cosmo_deerflow.synapse.progress import SignalWriter
from cosmo_deerflow.synapse.registry import census, subject
from cosmo_deerflow.synapse.sizes import limit_of

_RANDOM_CHARS = 16  # of a ULID
_SEAL_CHARS = 6


class StreamingNeuron(Protocol):
    async def __call__(self, input: dict[str, Any], context: list[Any], /) -> dict[str, Any]: ...

    def stopped(self, trace_id: str) -> None:
        """A STOP passed, perhaps for a trace on which a question is open."""

    async def aclose(self) -> None:
        """Returns once all calls have ended or been interrupted."""


def keep_answers_as_text(neuron_class: type) -> None:
    """An Axon takes any class whose name ends in `Neuron` for a language model, and turns an answer
    that quotes a tool call into a call of that tool."""
    neuron_class.__name__ += "Function"


class _Hosted:
    def __init__(self, neuron: StreamingNeuron, closing: Callable[[], Awaitable[None]]) -> None:
        self._neuron = neuron
        self.aclose = closing

    async def __call__(self, input: dict[str, Any], context: list[Any]) -> dict[str, Any]:
        reply = await self._neuron(input, context)
        if reply.get("__error__") and (task := CURRENT.get()):
            task.error_facts = {name: reply[name] for name in ("handle", "conversation", "usage") if name in reply}
        return reply


class StreamingAxon(Axon):
    """Works on a stock Dendrite. A `private` one is on a Synapse that only its adapter reaches, and
    believes what a TASK says of its sender."""

    def __init__(self, *, neuron_id: str, neuron: StreamingNeuron, private: bool = False, **axon: Any) -> None:
        super().__init__(neuron_id=neuron_id, neuron_fn=_Hosted(neuron, self._close), **axon)
        self._neuron = neuron
        self._private = private
        self._intake: ConcurrentSynapse | None = None
        self._answers: Subscription | None = None
        self.on_connect(self._listen_for_answers)

    def attach_to(self, dendrite: Dendrite) -> None:
        super().attach_to(dendrite)
        self._intake = ConcurrentSynapse.install(dendrite, self)
        self._intake.on_stop.append(self._neuron.stopped)

    async def step_aside(self) -> None:
        """Sends new TASKs to other replicas. With none, they keep coming here, to be refused."""
        if self._intake and self.dendrite:
            hosts = await census(self._intake.inner, self.dendrite.namespace, 0.3, working=True)
            if hosts[self.neuron_id] > self._intake.can_work[self.neuron_id]:
                await self._intake.set_joined(False)

    async def set_can_work(self, can_work: bool) -> None:
        """Call after each check of the host's health. While it cannot work and a replica can, it takes no TASK."""
        if self._intake and self.dendrite:
            self._intake.can_work[self.neuron_id] = can_work
            namespace = self.dendrite.namespace
            joined = can_work or not (await census(self._intake.inner, namespace, 0.3, working=True))[self.neuron_id]
            await self._intake.set_joined(joined)

    async def handle_task(self, task: Signal) -> Signal:
        intake, dendrite = self._intake, self.dendrite
        if intake is None or dendrite is None:
            return await super().handle_task(task)
        size = limit_of(intake.inner)
        guarded = bool(self.glia and self.glia.mode is Mode.ENFORCE and self.glia.has_policies)
        progress = SignalWriter(dendrite, self.neuron_id, task, size, guarded)
        caller = self._caller(task)
        job = TaskContext(
            trace_id=task.trace_id,
            size=size,
            emit=progress.emit,
            caller=caller,
            may_choose_keys=not self._private or bool(caller and caller.sender),
            context_ref=task.payload.get("context_ref"),
            finalize=bool(task.payload.get("finalize")),
            answers=task.parent_id,
            asks=self._new_question_id(),
            stop_reason=lambda: (stop := intake.stops.get(task.trace_id)) and stop.payload.get("reason"),
        )
        token = CURRENT.set(job)
        try:
            reply = await super().handle_task(task)
        finally:
            CURRENT.reset(token)
            await progress.aclose()
        if job.finalize:
            task.payload["finalize"] = True  # the Dendrite reads it next, and then sends FINAL
        if reply.type is SignalType.CLARIFICATION and job.asks:
            reply.id = job.asks
        if reply.type is SignalType.ERROR:
            reply.payload |= job.error_facts
        if size.room([reply.payload, reply.meta]) < 0:
            error = TooLarge(f"The reply is larger than this Synapse carries ({size.limit} bytes)")
            payload = {"code": error.code, "message": error.message, "recoverable": False}
            return task.reply(SignalType.ERROR, payload, Directed(id=self.neuron_id))
        return reply

    def _caller(self, task: Signal) -> SynadiaMeta | None:
        if "synadia" not in task.meta:
            return None
        try:
            caller = SynadiaMeta.model_validate(task.meta["synadia"])
        except ValidationError:
            return SynadiaMeta(private=True)
        if not self._private:
            caller.sender = None
        return caller

    def _new_question_id(self) -> str:
        """ULIDs of one millisecond differ only at the end, which the seal overwrites: so draw anew."""
        return self._sealed(new_event_id()[:-_RANDOM_CHARS] + secrets.token_hex(_RANDOM_CHARS // 2).upper())

    def _sealed(self, event_id: str) -> str:
        """The id with a last few characters by which any replica knows it for one of our questions."""
        head = event_id[:-_SEAL_CHARS]
        digest = hashlib.sha256(f"{self.neuron_id}\n{head}".encode()).hexdigest()
        return head + digest[:_SEAL_CHARS].upper()

    async def _listen_for_answers(self, _: object) -> None:
        """Plain `cosmo answer` sends a CLARIFICATION_ANSWER, which by itself resumes nothing."""
        assert self.dendrite
        dendrite = self.dendrite

        async def resume(answer: Signal) -> None:
            if answer.parent_id and self._sealed(answer.parent_id) == answer.parent_id:
                follow_up = task_signal(
                    trace_id=answer.trace_id,
                    parent_id=answer.parent_id,
                    directed=Directed(id=self.neuron_id),
                    input={"clarification": {"answer": answer.payload.get("answer")}},
                )
                await dendrite.synapse.publish(subject(dendrite.namespace, SignalType.TASK), follow_up)

        self._answers = await dendrite.subscribe(
            SignalType.CLARIFICATION_ANSWER, resume, queue_group=f"answers:{self.neuron_id}"
        )

    async def _close(self) -> None:
        if self._answers:
            await self._answers.unsubscribe()
        await self._neuron.aclose()
        if self._intake:
            await self._intake.finish(self.neuron_id)
