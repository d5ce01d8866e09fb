"""An Axon for a Neuron that runs long, reports progress and asks questions."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Protocol, TypedDict, Unpack, cast

from cosmonapse import Axon, Dendrite, Directed, Signal, SignalType
from cosmonapse.axon import ContextFetcher, OutputParser
from cosmonapse.envelope import discover_signal, task_signal
from cosmonapse.glia import Direction, Glia, RepairPolicy, mark_exempt
from cosmonapse.synapse.base import Subscription
from pydantic import ValidationError

from cosmo_deerflow.concurrency import BackgroundTasks
from cosmo_deerflow.errors import BadSetting, BridgeError, Forbidden, TooLarge, Unreachable
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.settings.keywords import SettingKeywords
from cosmo_deerflow.settings.loading import Settings, check_keywords
from cosmo_deerflow.standby import Claim, Election, JobHost
from cosmo_deerflow.synapse import policy, privates
from cosmo_deerflow.synapse.concurrent import ConcurrentSynapse
from cosmo_deerflow.synapse.context import CURRENT, Origin, SynadiaMeta, TaskContext
from cosmo_deerflow.synapse.outputs import write_error
from cosmo_deerflow.synapse.registry import census, claim_in, registers, subject
from cosmo_deerflow.synapse.signals import SignalWriter, random_event_id
from cosmo_deerflow.synapse.sizes import WRAPPING_BYTES, limit_of

log = logging.getLogger(__name__)

CENSUS_S = 0.3
PATIENT_CENSUS_S = 3  # how long a busy replica gets to answer, before we take back work that we can only fail
_ERROR_FACTS = ("handle", "conversation", "usage", "rest")
_SEAL_CHARS = 6


class AxonKeywords(TypedDict, total=False):
    """The keywords of a stock Axon that ours take too."""

    capabilities: list[str] | None
    catch_all: bool
    version: str | None
    neuron_kind: str
    context_fetcher: ContextFetcher | None
    tool_standard: str | None
    parallel_tools: bool
    output_parser: OutputParser | None
    glia: Glia | None
    strict_output: bool
    repair: RepairPolicy | None


class AxonAndSettingKeywords(AxonKeywords, SettingKeywords, total=False):
    """The keywords of a stock Axon, and the settings."""


def split_keywords(keywords: Mapping[str, object]) -> tuple[AxonKeywords, SettingKeywords]:
    given, ours = dict(keywords), AxonKeywords.__annotations__
    for name in "engrams", "effectors":
        if given.pop(name, None):
            raise BadSetting(f"{name}= would be ignored, since the agent calls only its own tools").then(
                "To let DeerFlow call them, declare each as [tools.NAME], or in tools="
            )
    check_keywords(given, [*Settings.model_fields, *ours])
    axon = {name: given.pop(name) for name in ours if name in given}
    return cast(AxonKeywords, axon), cast(SettingKeywords, given)


class StreamingNeuron(Protocol):
    """What a StreamingAxon hosts."""

    async def __call__(self, input: Json, context: list[object], /) -> Json: ...

    def stopped(self, trace_id: str) -> None:
        """Called for every STOP, since a question may be open on its trace."""

    async def aclose(self) -> None:
        """Returns once all calls have ended or been interrupted."""


class TextNeuron:
    """A Neuron whose answer stays text on a stock Axon, even if it quotes a tool call."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        privates.keep_answers_as_text(cls)


class _Hosted:
    """The `neuron_fn` of a StreamingAxon."""

    def __init__(self, neuron: StreamingNeuron, closing: Callable[[], Awaitable[None]]) -> None:
        self._neuron = neuron
        self.aclose = closing

    async def __call__(self, input: Json, context: list[object]) -> Json:
        if (task := CURRENT.get()) is None:
            return await self._neuron(input, context)
        if task.failure:
            return write_error(task.failure)
        task.reply = await self._neuron(input, context)
        return task.reply


async def _fetch(fetcher: ContextFetcher, reference: str) -> list[object]:
    """Calls `fetcher`, and fails the TASK if that fails. A stock Axon would run the TASK without its context."""
    try:
        return await fetcher(reference)
    except Exception as error:
        if task := CURRENT.get():
            task.failure = Unreachable(f"The context_fetcher failed with {type(error).__name__}, so nothing was run")
        raise


class StreamingAxon(Axon):
    """An Axon with progress signals, concurrent TASKs and replicas, for a stock Dendrite.

    A `private` one is on a Synapse that only its adapter reaches, and believes what a TASK says of its sender.
    With `jobs`, it stands by while a host with another job store serves its id.
    """

    def __init__(
        self,
        *,
        neuron_id: str,
        neuron: StreamingNeuron,
        private: bool = False,
        jobs: JobHost | None = None,
        **axon: Unpack[AxonKeywords],
    ) -> None:
        policy.refuse_tool_rules(axon.get("glia"))
        if fetcher := axon.get("context_fetcher"):
            axon["context_fetcher"] = partial(_fetch, fetcher)
        super().__init__(neuron_id=neuron_id, neuron_fn=_Hosted(neuron, self._close), **axon)
        self._neuron = neuron
        self._private = private
        self._synapse: ConcurrentSynapse | None = None
        self._has_working_replica = False
        self._escalations = policy.Escalations(neuron_id)
        self._subscriptions: list[Subscription] = []
        self._jobs = jobs
        self._store: tuple[str | None, float] = None, 0
        self._election = Election(f"the Neuron {neuron_id}", self._claim, self._find_rivals, self._set_serving)
        self._has_rival = False
        self._tasks = BackgroundTasks()
        self.on_connect(self._listen)

    @property
    def stands_by(self) -> bool:
        return self._jobs is not None and not self._election.is_serving

    def attach_to(self, dendrite: Dendrite) -> None:
        policy.refuse_tool_rules(self.glia)  # `attach_axon` may have given it another card
        super().attach_to(dendrite)
        self._synapse = ConcurrentSynapse.install(dendrite, self)
        self._synapse.on_stop.append(self._neuron.stopped)
        self._synapse.on_connect.append(self._enter_election)

    async def step_aside(self) -> None:
        """Sends new TASKs to other replicas, or to a host that takes over. If there is none, we refuse them."""

        async def keep_stepping_aside() -> None:
            while not self._has_working_replica:
                await asyncio.sleep(CENSUS_S)
                await self.set_can_work(False)

        await self._tasks.close()
        self._announce(draining=True)
        await self.set_can_work(False)
        self._tasks.spawn(keep_stepping_aside())

    async def set_can_work(self, can_work: bool) -> None:
        """Call after each check of the host's health. While it cannot work and a replica can, it takes no TASK."""
        if (synapse := self._synapse) and self.dendrite:
            synapse.can_work[self.neuron_id] = can_work
            wait_s = PATIENT_CENSUS_S if self._has_working_replica else CENSUS_S
            others = not can_work and await census(synapse.inner, self.dendrite.namespace, wait_s, working=True)
            self._has_working_replica = bool(others and others[self.neuron_id])
            await self._join()

    async def _join(self) -> None:
        assert self._synapse
        is_wanted = self._synapse.can_work[self.neuron_id] or not self._has_working_replica
        await self._synapse.set_joined(self.neuron_id, is_wanted and (self._election.is_serving or not self._jobs))

    def _announce(self, **facts: object) -> None:
        if self._synapse:
            self._synapse.announced.setdefault(self.neuron_id, {}).update(facts)

    def _claim(self) -> Claim:
        return Claim(*self._store, bool(self._synapse and self._synapse.can_work[self.neuron_id]))

    async def _enter_election(self) -> None:
        if self._jobs:
            self._store = await self._jobs.identify_store()
            self._announce(store=self._store[0], store_created=self._store[1])
            await self._election.begin()

    async def _find_rivals(self) -> list[Claim] | None:
        """The claims of this id's hosts, or None if the Synapse is away. A known rival may be busy, so gets longer."""
        assert self._synapse and self.dendrite
        bus, claims = self._synapse.inner, []
        for _ in range(int(PATIENT_CENSUS_S / CENSUS_S / 2) if self._has_rival else 1):
            found = await registers(bus, self.dendrite.namespace, CENSUS_S * (1 + self._has_rival), self.neuron_id)
            if claims := [claim for one in found if (claim := claim_in(one, self.neuron_id))]:
                break
        if self._has_rival and not found:  # not even our own REGISTER came, so the Synapse is away
            return None
        self._has_rival = any(claim.group != self._store[0] for claim in claims)
        return claims

    async def _set_serving(self, is_serving: bool) -> None:
        assert self._jobs and self._synapse and self.dendrite
        self._has_rival |= not is_serving
        self._announce(standby=not is_serving)
        if not is_serving:
            await self._join()
        await self._jobs.set_serving(is_serving)
        await self._join()
        if is_serving and self._tasks:  # it has taken over
            log.info("serving the Neuron %s in the namespace %s", self.neuron_id, self.dendrite.namespace)
            await self._call_roll()

    async def _call_roll(self) -> None:
        """Has all hosts of this id send a REGISTER, so that two which have both begun to serve hear each other."""
        assert self.dendrite
        discover = subject(self.dendrite.namespace, SignalType.DISCOVER)
        await self.dendrite.synapse.publish(discover, discover_signal(neuron=self.neuron_id))

    async def _hear(self, register: Signal) -> None:
        if claim := claim_in(register, self.neuron_id):
            self._election.hear(claim)

    async def handle_task(self, task: Signal) -> Signal:
        if self._synapse is None or self.dendrite is None:
            return await super().handle_task(task)
        try:
            decision = policy.decision_in(task) if self.glia else None
            reply = await (self._decided(task, decision) if decision is not None else self._run(task, task.parent_id))
            size = limit_of(self._synapse)
            if size.room_in(reply) + WRAPPING_BYTES < 0:
                raise TooLarge(f"The reply is larger than this Synapse carries ({size.limit} bytes)")
        except BridgeError as error:
            payload = {name: value for name, value in write_error(error).items() if name != "__error__"}
            return task.reply(SignalType.ERROR, payload, Directed(id=self.neuron_id))
        if reply.type is SignalType.PERMISSION:
            await self._escalations.note(reply)
        return reply

    async def _run(self, task: Signal, answers: str | None) -> Signal:
        synapse = self._synapse
        assert synapse and self.dendrite
        size, card = limit_of(synapse), self.glia
        progress = SignalWriter(self.dendrite, self.neuron_id, task, size, bool(card and policy.is_enforcing(card)))
        context = TaskContext(
            trace_id=task.trace_id,
            size=size,
            task_id=task.id,
            max_tool_calls=policy.max_tool_calls(card, self.dendrite.glia) if card or self.dendrite.glia else None,
            emit=progress.emit,
            caller=self._caller(task),
            origin=Origin.read(task.meta.get("origin")),
            owns_input=self._private,
            context_ref=task.payload.get("context_ref"),
            finalize=bool(task.payload.get("finalize")),
            answers=answers,
            asks=self._sealed(random_event_id()),
            stop_reason=lambda: (stop := synapse.stops.get(task.trace_id)) and stop.payload.get("reason"),
        )
        token = CURRENT.set(context)
        try:
            reply = await super().handle_task(task)
        finally:
            CURRENT.reset(token)
            await progress.aclose()
        if context.finalize:
            task.payload["finalize"] = True  # the Dendrite reads it next, and then sends FINAL
        match reply.type, context.reply:
            case SignalType.CLARIFICATION, _ if context.asks:
                reply.id = context.asks
            case SignalType.ERROR, dict(marker) if "__error__" in marker:  # a stock Axon drops these
                reply.payload |= {name: marker[name] for name in _ERROR_FACTS if name in marker}
            case SignalType.PERMISSION, made:  # the follow-up TASK will hold nothing of this one
                held = {"finalize": context.finalize} | ({} if made else task.payload)
                pending = {"payload": held, "meta": task.meta, "answers": answers}
                reply.payload["context"] = (reply.payload.get("context") or {}) | {"pending_task": pending}
        return reply

    async def _decided(self, task: Signal, decision: Json) -> Signal:
        """Does what an escalation held back. The card may deny the grant, but does not escalate it again."""
        assert self.glia
        outcome = await self.glia.check(task, direction=Direction.INBOUND, component=self.neuron_id)
        if outcome and outcome.denied:
            raise Forbidden(f"Refused by policy: {outcome.reason}")
        held = await self._escalations.take(task)
        if decision.get("granted") is not True:
            raise Forbidden(
                f"Refused by policy: the permission was not granted ({decision.get('reason') or 'no reason'})"
            )
        match held:
            case {"pending_task": {"payload": dict(payload)}, "pending_output": dict(output)}:
                task.payload["finalize"] = payload.get("finalize")
                return task.reply(SignalType.AGENT_OUTPUT, output, Directed(id=self.neuron_id))
            case {"pending_task": {"payload": dict(payload), "meta": dict(meta), "answers": str() | None as answers}}:
                task.payload, task.meta = payload, meta
                return await self._run(mark_exempt(task), answers)
        raise Forbidden("Refused by policy: that permission cannot be taken up here")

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

    def _sealed(self, event_id: str) -> str:
        """The id with a last few characters by which any replica knows it for one of our questions."""
        head = event_id[:-_SEAL_CHARS]
        digest = hashlib.sha256(f"{self.neuron_id}\n{head}".encode()).hexdigest()
        return head + digest[:_SEAL_CHARS].upper()

    async def _listen(self, _: object) -> None:
        assert self.dendrite
        subscribe, group = self.dendrite.subscribe, f"answers:{self.neuron_id}"
        self._subscriptions.append(await subscribe(SignalType.CLARIFICATION_ANSWER, self._resume, queue_group=group))
        if self._jobs:
            registers_here = subject(self.dendrite.namespace, SignalType.REGISTER)
            self._subscriptions.append(await self.dendrite.synapse.subscribe(registers_here, self._hear))
            self._tasks.spawn(self._election.run())
            await self._call_roll()
        if self.glia:
            self._subscriptions += [
                await subscribe(SignalType.PERMISSION_DECISION, self._resume, queue_group=group),
                await subscribe(SignalType.PERMISSION, self._escalations.note),
                await subscribe(SignalType.TASK, self._escalations.note),
            ]

    async def _resume(self, answer: Signal) -> None:
        """Sends the follow-up TASK for plain `cosmo answer`, whose own signal would resume nothing."""
        assert self.dendrite
        asked = answer.parent_id or ""
        if answer.type is SignalType.PERMISSION_DECISION and asked in self._escalations:
            input = {"permission": answer.payload}
        elif answer.type is SignalType.CLARIFICATION_ANSWER and self._sealed(asked) == asked:
            input = {"clarification": {"answer": answer.payload.get("answer")}}
        else:
            return
        task = task_signal(trace_id=answer.trace_id, parent_id=asked, directed=Directed(id=self.neuron_id), input=input)
        await self.dendrite.synapse.publish(subject(self.dendrite.namespace, SignalType.TASK), task)

    async def _close(self) -> None:
        await self._tasks.close()
        while self._subscriptions:
            await self._subscriptions.pop().unsubscribe()
        await self._neuron.aclose()
        if self._synapse:
            await self._synapse.finish(self.neuron_id)
