"""DeerFlow as a Neuron: dict in, service, dict out."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

from cosmonapse import Dendrite

from cosmo_deerflow import __version__
from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.errors import BridgeError, TooLarge
from cosmo_deerflow.jobs.service import JobService
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Text
from cosmo_deerflow.model.requests import QuestionLink, Request, RequestContext, ResultRequest, RunRequest
from cosmo_deerflow.model.results import Answer, Result
from cosmo_deerflow.model.tool_calls import refuse_tool_call
from cosmo_deerflow.runs.runtime import Runtime
from cosmo_deerflow.settings.agent import slug
from cosmo_deerflow.settings.keywords import AllKeywords
from cosmo_deerflow.settings.loading import Settings, load_settings, take_settings
from cosmo_deerflow.synapse.axon import StreamingAxon, keep_answers_as_text
from cosmo_deerflow.synapse.context import TaskContext, current_context
from cosmo_deerflow.synapse.inputs import read_request
from cosmo_deerflow.synapse.outputs import Json, write_error, write_result
from cosmo_deerflow.synapse.sizes import DEV, SizeLimit, stated_limit

CAPABILITIES = ("research", "deerflow")


def namespace_scope(namespace: str, neuron_id: str) -> str:
    return f"cosmonapse.{namespace}.{neuron_id}"


def axon_defaults() -> dict[str, Any]:
    """How DeerFlow appears in a registry. Replicas must agree, or a routed TASK runs on each."""
    return {"capabilities": list(CAPABILITIES), "version": __version__}


def events_name(settings: Settings, namespace: str) -> str:
    """`agent.owner` in the subjects of job events. With no owner, the namespace stands for one."""
    return f"{settings.agent}.{slug(settings.owner or namespace) or 'default'}"


class ServiceNeuron:
    """A JobService as a Neuron. `size` is the Synapse's limit, for when a stock Axon hides it."""

    def __init__(self, service: JobService, size: SizeLimit = DEV) -> None:
        self.service = service
        self._size = size

    async def __call__(self, input: dict[str, Any], context: list[Any] | None = None) -> dict[str, Any]:
        task = current_context(self._size)
        # The adapter passes a question's handle back with its answer. An orchestrator need not.
        link = None if task.caller else QuestionLink(task.asks, task.answers, task.finalize)
        request_context = replace(task.request_context(), link=link)
        try:
            request = await self._read(input, task, request_context)
            result = await self.service.handle(request, request_context)
            if isinstance(request, RunRequest) and request.is_chat and isinstance(result, Answer):
                result = await _as_chat(result, request, task)
            return _fitted(result, task.size)
        except BridgeError as error:
            return write_error(error)
        finally:
            task.finalize |= bool(link and link.finalize)

    def stopped(self, trace_id: str) -> None:
        self.service.stopped(trace_id)

    async def aclose(self) -> None:
        await self.service.drain()
        await self.service.runtime.aclose()

    async def _read(self, input: object, task: TaskContext, context: RequestContext) -> Request:
        try:
            refuse_tool_call(task.trace_id, task.caller.via if task.caller else ())
            await self.service.start()
            request = read_request(input, task.context_ref)
        except BridgeError as error:
            self.service.runtime.report_failure(task.trace_id, context.caller, error)
            raise
        if isinstance(request, RunRequest | ResultRequest) and request.stream is None and task.caller:
            request = replace(request, stream=task.caller.stream)
        # Every ChatReceptor user who gives no session is in the one named "default".
        if isinstance(request, RunRequest) and request.is_chat and task.context_ref not in (None, "default"):
            return replace(request, conversation=request.conversation or f"chat:{task.context_ref}")
        return request


async def _as_chat(answer: Answer, request: RunRequest, task: TaskContext) -> Answer:
    """A ChatReceptor would show a CLARIFICATION as raw JSON."""
    if answer.question is None:
        return answer
    addition = (MESSAGE_SEPARATOR if answer.text else "") + questions.render(answer.question)
    if request.stream:
        await task.emit([Text(addition)])
    return replace(answer, text=answer.text + addition, question=None)


def _fitted(result: Result, size: SizeLimit) -> Json:
    """An answer keeps the data of as many of its files as fit the Synapse."""
    while size.room(reply := write_result(result)) < 0 and isinstance(result, Answer):
        if whole := [file for file in result.files if file.data]:
            files = tuple(replace(file, data=None) if file is whole[-1] else file for file in result.files)
            result = replace(result, files=files)
        elif result.question and result.text:
            result = replace(result, text="")
        else:
            error = TooLarge(
                f"The answer is larger than this Synapse carries ({size.limit} bytes)",
                handle=result.ids.handle,
                conversation=result.ids.conversation,
                usage=result.total_usage,
            )
            raise error.then(f'Read it in pieces with action "file", no filename, and handle {error.handle}')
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
        bucket = Bucket(loaded.object_store, self._nats.connect) if loaded.object_store else None
        self._runtime = Runtime(loaded, bucket, self._nats.connect)
        super().__init__(self._service(f"neuron.{scope}", scope), stated_limit(max_signal_bytes))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Afterwards it can serve again, as when its Dendrite is started a second time."""
        await super().aclose()
        await self._nats.aclose()
        self._runtime.reopen()

    def _service(self, scope: str, namespace: str) -> JobService:
        return JobService(self._runtime, scope, events_name=events_name(self._settings, namespace))


keep_answers_as_text(DeerFlowNeuron)


class DeerFlowAxon(StreamingAxon):
    """DeerFlow on any Dendrite, with progress signals, concurrent TASKs and replicas.

    Keywords that are settings go to the Neuron, and the rest, such as `glia`, to the Axon.
    """

    def __init__(self, *, neuron_id: str = "deerflow", config_file: str | Path | None = None, **keywords: Any) -> None:
        settings = take_settings(keywords)
        self.neuron = DeerFlowNeuron(config_file=config_file, neuron_id=neuron_id, **settings)
        super().__init__(neuron_id=neuron_id, neuron=self.neuron, **axon_defaults() | keywords)
        self.on_connect(lambda _: self.neuron.service.start())

    def attach_to(self, dendrite: Dendrite) -> None:
        super().attach_to(dendrite)
        scope = namespace_scope(dendrite.namespace, self.neuron_id)
        self.neuron.service = self.neuron._service(scope, dendrite.namespace)
