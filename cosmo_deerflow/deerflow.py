"""DeerFlow as a Neuron: dict in, service, dict out."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from cosmonapse import Dendrite, Synapse
from cosmonapse.glia import current_caller_gate

from cosmo_deerflow import __version__
from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.jobs.runtime import Runtime
from cosmo_deerflow.jobs.service import JobService
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Text
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import (
    FileRequest,
    QuestionLink,
    Request,
    ResultRequest,
    RunRequest,
)
from cosmo_deerflow.model.results import Answer
from cosmo_deerflow.model.steering import early_note
from cosmo_deerflow.model.tool_calls import refuse_tool_call
from cosmo_deerflow.settings.agent import slug
from cosmo_deerflow.settings.keywords import AllKeywords
from cosmo_deerflow.settings.loading import Settings, load_settings
from cosmo_deerflow.synapse.axon import AxonAndSettingKeywords, AxonKeywords, StreamingAxon, TextNeuron, split_keywords
from cosmo_deerflow.synapse.context import (
    TaskContext,
    current_context,
    files_note,
    refuse_bare_permission,
    with_context,
)
from cosmo_deerflow.synapse.fitting import fitted, piece_of_rest
from cosmo_deerflow.synapse.inputs import read_request
from cosmo_deerflow.synapse.outputs import read_result, write_error
from cosmo_deerflow.synapse.policy import ToolGuard, ToolWatch
from cosmo_deerflow.synapse.repair import IS_QUESTION, is_repairable, repair_request, repaired
from cosmo_deerflow.synapse.sizes import DEV, SizeLimit, is_in_process, stated_limit

if TYPE_CHECKING:
    from cosmo_deerflow.tools.embedded import EmbeddedTools

CAPABILITIES = ("research", "deerflow")


def namespace_scope(namespace: str, neuron_id: str) -> str:
    return f"cosmonapse.{namespace}.{neuron_id}"


def axon_defaults() -> AxonKeywords:
    """How DeerFlow appears in a registry. Replicas must agree, or a routed TASK runs on each."""
    return {"capabilities": list(CAPABILITIES), "version": __version__}


def events_name(settings: Settings, namespace: str) -> str:
    """`agent.owner` in the subjects of job events. With no owner, the namespace stands for one."""
    return f"{settings.agent}.{slug(settings.owner or namespace) or 'default'}"


class ServiceNeuron(TextNeuron):
    """A JobService as a Neuron. `size` is the Synapse's limit, for when a stock Axon hides it."""

    def __init__(self, service: JobService, size: SizeLimit = DEV) -> None:
        self.service = service
        self._size = size

    async def __call__(self, input: Mapping[str, object], context: list[object] | None = None) -> dict[str, Any]:
        task = current_context(self._size)
        try:
            return task.note_reply(await self._reply(input, context, task))
        except BridgeError as error:
            return task.note_reply(write_error(error))

    def stopped(self, trace_id: str) -> None:
        self.service.stopped(trace_id)

    async def aclose(self) -> None:
        await self.service.aclose()
        await self.service.runtime.aclose()

    async def _reply(self, input: Mapping[str, object], fetched: object, task: TaskContext) -> Json:
        # The adapter passes a question's handle back with its answer. An orchestrator need not.
        link = None if task.caller else QuestionLink(task.asks, task.answers, task.finalize)
        context, earlier = task.request_context(link), task.sent_back(input)
        if earlier and not is_repairable(input, earlier):
            return earlier
        try:
            refuse_tool_call(task.trace_id, task.caller.via if task.caller else ())
            await self.service.start()
            request = _read(input, fetched, task, is_repair=earlier is not None)
        except BridgeError as error:
            self.service.runtime.reports.failure(task.trace_id, context.caller, error)
            raise
        before = read_result(request, earlier) if earlier else None
        if earlier and isinstance(request, RunRequest) and isinstance(before, Answer):
            budget = request.token_budget or self.service.runtime.settings.token_budget
            if not (repair := repair_request(request, before, input.get("repair"), budget)):
                return earlier
            request = repair
        try:
            if task.max_tool_calls is None and current_caller_gate() is None:  # the Axon has no Glia card
                result = await self.service.handle(request, context)
            else:
                guard = ToolGuard(task.max_tool_calls)
                result = await ToolWatch(self.service.handle, context, guard, self.service.runtime.tasks).handle(
                    request
                )
        finally:
            task.finalize |= bool(link and link.finalize)
        if isinstance(result, Answer) and isinstance(request, FileRequest):
            result = piece_of_rest(result, request.offset)
        if isinstance(result, Answer):
            result = repaired(result, before) if isinstance(before, Answer) else result
            if isinstance(request, RunRequest) and request.is_chat:
                return await _as_chat(result, request, task)
        return fitted(result, task.size)


def _read(input: object, fetched: object, task: TaskContext, *, is_repair: bool) -> Request:
    refuse_bare_permission(input, "DeerFlowAxon")
    if is_repair and isinstance(input, dict):
        input = {name: value for name, value in input.items() if name != "repair"}
    request = read_request(input, task.context_ref)
    if task.owns_input and isinstance(input, dict):
        input.clear()  # a prompt may wait for long, and the TASK would hold its files a second time, in base64
    if isinstance(request, RunRequest | ResultRequest) and request.stream is None and task.caller:
        request = replace(request, stream=task.caller.stream)
    if not isinstance(request, RunRequest):
        return request
    # Every ChatReceptor user who gives no session is in the one named "default".
    if request.is_chat and task.context_ref not in (None, "default"):
        request = replace(request, conversation=request.conversation or f"chat:{task.context_ref}")
    return (
        request
        if request.reply or is_repair or not fetched
        else replace(request, prompt=with_context(request.prompt, fetched))
    )


async def _as_chat(answer: Answer, request: RunRequest, task: TaskContext) -> Json:
    """`answer` for a ChatReceptor, which shows only `response`, and would show a CLARIFICATION as raw JSON."""
    addition = files_note([file.filename for file in answer.files])
    if answer.stop_reason:
        addition += MESSAGE_SEPARATOR + early_note(answer.stop_reason)
    if answer.question:
        addition += MESSAGE_SEPARATOR + questions.render(answer.question)
    addition = addition if answer.text else addition.lstrip()
    if addition and request.stream:
        await task.emit([Text(addition)])
    reply = fitted(replace(answer, text=answer.text + addition, question=None), task.size)
    if answer.question and isinstance(meta := reply["meta"], dict):
        meta[IS_QUESTION] = True
    return reply


class DeerFlowNeuron(ServiceNeuron):
    """DeerFlow as the `neuron_fn` of a stock Axon, or to call directly.

    `settings` beat the environment and the config file. Neurons with the same `scope` share their
    conversations. A stock Axon does not show its Synapse, so replies are kept within what the dev
    Synapse carries unless `max_signal_bytes` says more.
    """

    def __init__(
        self,
        *,
        scope: str = "deerflow",
        max_signal_bytes: int | None = None,
        config_file: str | Path | None = None,
        **settings: Unpack[AllKeywords],
    ) -> None:
        self._settings = loaded = load_settings(settings, config_file)
        self._nats = NatsConnection(loaded)  # connects only for objects or the queue
        self._tools: EmbeddedTools | None = None  # set by a DeerFlowAxon that serves tools
        self._runtime = Runtime(loaded, self._nats.connect)
        super().__init__(self._service(f"neuron.{scope}", scope), stated_limit(max_signal_bytes))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Drains and disconnects. Afterwards it can serve again, as when its Dendrite is started a second time."""
        if self._tools:  # the runs that drain may yet call them
            await self.service.drain()
            await self._tools.aclose()
        await super().aclose()
        await self._nats.aclose()
        self._runtime.reopen()

    def _service(self, scope: str, namespace: str, *, private: bool = False) -> JobService:
        return JobService(self._runtime, scope, events_name=events_name(self._settings, namespace), private=private)


class DeerFlowAxon(StreamingAxon):
    """DeerFlow on any Dendrite, with progress signals, concurrent TASKs and replicas.

    Keywords that are settings go to the Neuron, and the rest, such as `glia`, to the Axon. Conversations, keys
    and handles belong to the namespace and the id, or else to all Axons and Neurons with the same `scope`.
    On a Synapse that other processes reach, it refuses prompts that would share the login's long-term memory.
    With `tools`, it serves them to DeerFlow while its Dendrite runs, on that Dendrite's Synapse and namespace.
    """

    def __init__(
        self,
        *,
        neuron_id: str = "deerflow",
        scope: str | None = None,
        config_file: str | Path | None = None,
        **keywords: Unpack[AxonAndSettingKeywords],
    ) -> None:
        axon, settings = split_keywords(keywords)
        self._scope = scope
        self.neuron = DeerFlowNeuron(scope=scope or "", config_file=config_file, neuron_id=neuron_id, **settings)
        super().__init__(neuron_id=neuron_id, neuron=self.neuron, **axon_defaults() | axon)

    def attach_to(self, dendrite: Dendrite) -> None:
        super().attach_to(dendrite)
        scope = f"neuron.{self._scope}" if self._scope else namespace_scope(dendrite.namespace, self.neuron_id)
        private = not is_in_process(dendrite.synapse)
        self.neuron.service = self.neuron._service(scope, self._scope or dendrite.namespace, private=private)
        self._jobs = self.neuron.service
        if self._synapse and self.neuron._settings.tools:
            self._synapse.on_connect.insert(0, partial(self._serve_tools, self._synapse.inner, dendrite.namespace))

    async def _serve_tools(self, synapse: Synapse, namespace: str) -> None:
        from cosmo_deerflow.tools.embedded import EmbeddedTools

        neuron = self.neuron
        neuron._tools = EmbeddedTools(neuron._settings, neuron._nats, synapse, namespace)
        await neuron._tools.start(neuron._runtime.database)
