"""Plays one run through the lead agent's graph, node by node."""

import asyncio
from functools import partial

from . import approvals, graph, messages, middleware
from .context import RunContext
from .eventlog import EventLog
from .guards import Guards
from .model import Model
from .model_input import is_prompt
from .records import HOME, SAFE_ID, USER_DATA, JsonDict, RunError, has_nul
from .subagent import delegate
from .tools import Tools

TOOL_S = 0.001  # With no pause at all, a long `@loop` would overrun readers that keep up with DeerFlow.


class Agent:
    """The lead agent of one run."""

    def __init__(self, context: RunContext, log: EventLog) -> None:
        request, version = context.request, context.version
        plan, subagents = bool(request.option("is_plan_mode")), bool(request.option("subagent_enabled"))
        self._context = context
        self._store = context.store
        self._progress = context.progress
        self._version = version
        self._thread = context.thread
        self._run = context.run
        self._request = request
        self._out = context.out
        self._log = log
        self._limit = request.recursion_limit(version)
        self._nodes = graph.nodes(version, plan=plan, subagents=subagents)
        self._tools = Tools(context, partial(delegate, context))
        self._model = Model(context, context.out, self._tools.names)
        guards = Guards(context, self._model)
        self._guards = {
            "SafetyFinishReasonMiddleware.after_model": guards.safety,
            "ModelLengthFinishReasonMiddleware.after_model": guards.length,
            "TerminalResponseMiddleware.after_model": guards.empty,
            "LoopDetectionMiddleware.after_model": guards.loop,
            "SubagentLimitMiddleware.after_model": guards.subagents,
            "TodoMiddleware.after_model": guards.todos,
        }
        self._answer: JsonDict = {}
        self._presented: set[str] = set()
        self._count_at_yield = 0
        self._rejected: set[str] | None = None

    async def play(self, incoming: list[JsonDict], rejected: set[str] | None = None) -> None:
        """With `rejected`, it goes on from calls that waited for approval."""
        self._rejected = rejected
        run = self._run
        outputs_before = dict(self._thread.outputs)
        try:
            self._check_start(incoming)
            await self._play(incoming)
        except RunError as error:
            if self._out.step:  # DeerFlow's journal misses a failure to build the agent.
                run.record("run.error", "error", str(error), error_type=error.name)
            self._log.publish("error", {"message": str(error), "name": error.name})
            run.status = "error"
        else:
            run.record("run.end", "outputs", {}, status="success")
            if run.status != "waiting_for_input":
                run.status = "error" if self._counts_as_failed(outputs_before) else "success"

    def _counts_as_failed(self, outputs_before: dict[str, bytes]) -> bool:
        """2.0 blames a run for a model failure anywhere in its thread, and 2.1 for files that it did not present."""
        if self._run.model_failed:
            return True
        if self._version == "2.0":
            return any(map(messages.is_failure, self._thread.messages))
        made = [name for name, data in self._thread.outputs.items() if outputs_before.get(name) != data]
        paths = {f"{USER_DATA}/outputs/{name}" for name in made if not name.startswith(".")}
        return bool(paths) and not paths & self._presented

    def _check_start(self, incoming: list[JsonDict]) -> None:
        assistant = self._request.assistant_id
        name = self._request.option("agent_name") or (assistant if assistant != "lead_agent" else None)
        user_id = self._run.user_id
        if not SAFE_ID.fullmatch(user_id):
            raise RunError("ValueError", f"Invalid user_id {user_id!r}")
        if name and str(name) not in self._store.options.agents:
            raise RunError("FileNotFoundError", f"Agent directory not found: {HOME}/{user_id}/agents/{name}")
        if self._store.options.database == "postgres" and has_nul(incoming):
            raise RunError("UntranslatableCharacter", "unsupported Unicode escape sequence")
        if not SAFE_ID.fullmatch(self._thread.thread_id):
            raise RunError("ValueError", f"Invalid thread_id {self._thread.thread_id!r}")

    async def _play(self, incoming: list[JsonDict]) -> None:
        run, out = self._run, self._out
        run.record("run.start", "trace", {"chain": "unknown"})
        self._thread.pending = []
        self._thread.apply({"messages": incoming})
        out.values(self._thread.values)
        self._progress.count_message()
        if self._context.stall == "input":
            await asyncio.Future()
        if self._rejected is None:
            await self._hook("before_agent")
        else:
            await self._use_tools(self._thread.messages[-1]["tool_calls"], {})
        while True:
            await self._hook("before_model")
            self._enter("model")
            self._answer = await self._model.call(self._thread.messages)
            if usage := self._answer["usage_metadata"]:
                self._progress.count_call("lead_agent", usage)
            await self._leave({"messages": [self._answer]})
            sent_back = await self._hook("after_model")
            run.model_failed |= messages.is_failure(self._answer)
            if sent_back:
                continue
            calls = self._answer["tool_calls"]
            if approvals.pause(run, calls, self._store.options.needs_approval):
                return
            if calls:
                await self._use_tools(calls, self._model.written(self._answer))
            # A question ends the run only if the model called nothing else with it.
            if all(call["name"] == "ask_clarification" for call in calls):
                break
        await self._hook("after_agent")
        self._thread.next_node = None

    async def _use_tools(self, calls: list[JsonDict], written: dict[str, bytes]) -> None:
        """The calls run at once, in one step of the graph, and each result is an update of its own."""
        self._enter("tools")
        await asyncio.sleep(TOOL_S)

        async def use(call: JsonDict) -> JsonDict:
            if call["id"] in (self._rejected or ()):
                refusal = {"name": call["name"], "tool_call_id": call["id"], "status": "error"}
                update: JsonDict = {"messages": [messages.message("tool", "The user rejected this call.", **refusal)]}
            else:
                update = await self._tools.use(call, written.get(call["id"]))
            self._out.message(update["messages"][0])
            self._out.update(update)
            self._progress.count_message()
            self._thread.pending += update["messages"] if self._version == "2.1" else []
            return update

        updates = await asyncio.gather(*map(use, calls))
        self._thread.pending = []
        for update in updates:
            self._presented.update(update.get("artifacts", ()))
            self._thread.apply(update)
        self._out.values(self._thread.values)
        await self._end_step()

    async def _hook(self, hook: str) -> bool:
        """Returns whether a node sent the model back to work, which skips the nodes after it."""
        for node in self._nodes[hook]:
            self._enter(node)
            update = None
            match node:
                case "ThreadDataMiddleware.before_agent":
                    update = middleware.thread_data(self._context)
                case "UploadsMiddleware.before_agent":
                    update = middleware.uploads(self._context)
                case "DynamicContextMiddleware.before_agent":
                    update = middleware.remind(self._context)
                case "TitleMiddleware.after_model":
                    update = await middleware.title(self._context, self._answer)
                case "TokenUsageMiddleware.after_model":
                    update = {"messages": [messages.attributed(self._answer)]}
                case "MemoryMiddleware.after_agent":
                    prompts = (messages.text_of(m) for m in self._thread.messages if is_prompt(m))
                    self._store.memories.queue(self._run.user_id, self._thread.thread_id, prompts)
                case _ if node in self._guards:
                    update = self._guards[node](self._answer)
            if update and hook == "after_model" and "messages" in update:
                [self._answer] = update["messages"]
            await self._leave(update)
            if update and "jump_to" in update:
                return True
        return False

    def _enter(self, node: str) -> None:
        self._thread.next_node = node
        self._out.enter(node)

    async def _leave(self, update: JsonDict | None) -> None:
        self._out.update(update)
        if update is not None:
            self._thread.apply(update)
            self._out.values(self._thread.values)
        await self._end_step()

    async def _end_step(self) -> None:
        if self._out.step >= self._limit:
            text = f"Recursion limit of {self._limit} reached without hitting a stop condition."
            raise RunError("GraphRecursionError", text)
        # Only a burst of tokens may overrun a reader that keeps up, however small the buffer.
        log = self._log
        if log.count - self._count_at_yield > log.capacity // 4:
            self._count_at_yield = log.count
            await asyncio.sleep(0)
