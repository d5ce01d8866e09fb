"""Plays one run through the lead agent's graph, node by node."""

import asyncio

from . import graph, messages
from .emitter import Emitter
from .eventlog import EventLog
from .model_call import call_model
from .run_request import RunRequest
from .script import Failure, Reply, next_reply
from .store import HOME, THREAD_ID, Json, Run, Thread, Version, now
from .tools import Tools

TOOL_S = 0.001  # With no pause at all, a long `@loop` would overrun readers that keep up with DeerFlow.
TITLE_CHARS = 50


class RunError(Exception):
    """Ends the run with an `error` event. `name` is the exception that DeerFlow would report."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Agent:
    def __init__(self, version: Version, thread: Thread, run: Run, request: RunRequest, log: EventLog) -> None:
        plan, subagents = bool(request.option("is_plan_mode")), bool(request.option("subagent_enabled"))
        absent = {tool for tool, present in (("write_todos", plan), ("task", subagents)) if not present}
        self._version: Version = version
        self._thread = thread
        self._run = run
        self._request = request
        self._log = log
        self._limit = request.recursion_limit(version)
        self._nodes = graph.nodes(version, plan=plan, subagents=subagents)
        self._out = Emitter(version, run, request, log)
        self._tools = Tools(version, thread, run, self._out, absent)
        self._answer: Json = {}
        self._count_at_yield = 0

    async def play(self, incoming: list[Json]) -> None:
        run = self._run
        self._log.publish("metadata", {"run_id": run.run_id, "thread_id": run.thread_id})
        try:
            self._check_agent()
            await self._play(incoming)
        except RunError as error:
            if self._out.step:  # DeerFlow's journal misses a failure to build the agent.
                run.record("run.error", "error", str(error), error_type=error.name)
            self._log.publish("error", {"message": str(error), "name": error.name})
            run.status = "error"
        else:
            run.record("run.end", "outputs", {}, status="success")
            # 2.0 looks for a model failure in the whole thread, so one taints every later run.
            suspects = self._thread.messages if self._version == "2.0" else [self._answer]
            failed = any(m["additional_kwargs"].get("deerflow_error_fallback") for m in suspects)
            run.status = "error" if failed else "success"

    def _check_agent(self) -> None:
        assistant = self._request.assistant_id
        name = self._request.option("agent_name") or (assistant if assistant != "lead_agent" else None)
        if name:
            raise RunError("FileNotFoundError", f"Agent directory not found: {HOME}/agents/{name}")
        if not THREAD_ID.fullmatch(self._thread.thread_id):
            raise RunError("ValueError", f"Invalid thread_id {self._thread.thread_id!r}")

    async def _play(self, incoming: list[Json]) -> None:
        run, out = self._run, self._out
        run.record("run.start", "trace", {"chain": "unknown"})
        self._thread.apply({"messages": incoming})
        out.values(self._thread.values)
        run.totals["message_count"] += 1
        await self._hook("before_agent")
        user_texts = messages.user_texts(self._thread.messages, self._version)
        results: list[str] = []
        while True:
            await self._hook("before_model")
            reply = next_reply(user_texts, results)
            out.enter("model")
            self._answer = await self._call_model(reply)
            await self._leave({"messages": [self._answer]})
            await self._hook("after_model")
            if not isinstance(reply, Reply) or reply.call is None:
                break
            out.enter("tools")
            await asyncio.sleep(TOOL_S)
            update = self._tools.use(reply.call, self._answer["tool_calls"][0]["id"])
            out.message(update["messages"][0])
            results.append(update["messages"][0]["content"])
            run.totals["message_count"] += 1
            await self._leave(update)
            if reply.call.name == "ask_clarification":
                break
        await self._hook("after_agent")

    async def _call_model(self, reply: Reply | Failure, *, for_title: bool = False) -> Json:
        answer = await call_model(self._out, reply)
        if answer["usage_metadata"]:
            self._run.count_call("middleware" if for_title else "lead_agent", answer["usage_metadata"])
            self._run.totals["message_count"] += 1
        return answer

    async def _hook(self, hook: str) -> None:
        for node in self._nodes[hook]:
            self._out.enter(node)
            update = None
            match node:
                case "ThreadDataMiddleware.before_agent":
                    update = self._thread_data()
                case "UploadsMiddleware.before_agent":
                    update = self._uploads()
                case "DynamicContextMiddleware.before_agent":
                    update = self._remind()
                case "TitleMiddleware.after_model":
                    update = await self._title()
                case "TokenUsageMiddleware.after_model":
                    update = {"messages": [messages.attributed(self._answer)]}
            await self._leave(update)

    async def _leave(self, update: Json | None) -> None:
        self._out.update(update)
        if update is not None:
            self._thread.apply(update)
            self._out.values(self._thread.values)
        if self._out.step >= self._limit:
            text = f"Recursion limit of {self._limit} reached without hitting a stop condition."
            raise RunError("GraphRecursionError", text)
        # Only a burst of tokens may overrun a reader that keeps up, however small the buffer.
        log = self._log
        if log.count - self._count_at_yield > log.capacity // 4:
            self._count_at_yield = log.count
            await asyncio.sleep(0)

    def _thread_data(self) -> Json:
        """Stamps the new message with the run's id, and in doing so replays the whole thread."""
        history = self._thread.messages
        if history and history[-1]["type"] == "human":
            stamped = messages.annotated(history[-1], run_id=self._run.run_id, timestamp=now().isoformat())
            history[-1] = stamped | {"name": stamped["name"] or "user-input"}
        root = f"{HOME}/threads/{self._thread.thread_id}/user-data"
        paths = {f"{folder}_path": f"{root}/{folder}" for folder in ("workspace", "uploads", "outputs")}
        return {"thread_data": paths, "messages": history}

    def _uploads(self) -> Json | None:
        history = self._thread.messages
        if history and history[-1]["type"] == "human":
            files = messages.announced_uploads(history[-1], self._thread.uploads, self._version)
            if files:
                history[-1] = messages.with_uploads(history[-1], files, self._version)
                return {"uploaded_files": files, "messages": history}
        return {"uploaded_files": []} if self._version == "2.1" else None

    def _remind(self) -> Json | None:
        """The reminder takes a human message's id and place, and that message moves to the end.

        2.0 picks the first one that is no summary. Given a history on a new thread, it therefore answers
        the oldest message.
        """
        history = self._thread.messages
        humans = [m for m in history if m["type"] == "human" and m.get("name") != "summary"]
        if not humans or any(map(messages.is_reminder, history)):
            return None
        human = humans[0 if self._version == "2.0" else -1]
        moved = human | {"id": f"{human['id']}__user"}
        self._out.message(moved)
        return {"messages": [messages.reminder(self._version, human["id"]), moved]}

    async def _title(self) -> Json | None:
        if self._thread.values.get("title"):
            return None
        humans = [m for m in self._thread.messages if m["type"] == "human" and not messages.is_reminder(m)]
        if len(humans) != 1:
            return None
        text = messages.text_of(humans[0])
        title = text[:TITLE_CHARS].rstrip() + "..." if len(text) > TITLE_CHARS else text or "New Conversation"
        if self._version == "2.0" and self._answer["usage_metadata"]:
            # 2.0 asks the model, and the title's tokens share the stream with the answer's.
            title = (await self._call_model(Reply(("Title: ", title)), for_title=True))["content"]
        return {"title": title}
