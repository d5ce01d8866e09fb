"""The job that a call comes from: whether it may use a tool, and what the job store keeps of the call."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass

from pydantic import JsonValue

from cosmo_deerflow.errors import BridgeError, Forbidden, StoreFailed
from cosmo_deerflow.model.jobs import Failure, Job, Refused, Stop
from cosmo_deerflow.model.stored import Returned
from cosmo_deerflow.model.tool_calls import BUS_PREFIX, NO_THREAD
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.settings.tools import ToolSettings
from cosmo_deerflow.store.jobs import JobStore, running_on
from cosmo_deerflow.store.opening import Database
from cosmo_deerflow.store.results import ResultStore
from cosmo_deerflow.synapse.context import Origin
from cosmo_deerflow.tools.install import HOW_TO_INSTALL

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Asker:
    """Who makes a call. Only an `open` tool has one with no job."""

    origin: Origin
    store: JobStore | None = None
    job: Job | None = None

    async def lost_result(self, tool: str, arguments: JsonValue) -> str | None:
        """The earlier result of this same call, if DeerFlow lost it in a crash or an interruption."""
        if not (self.store and self.job and self.job.run.number > 1):
            return None
        return await ResultStore(self.store.database).take_lost(self.job, BUS_PREFIX + tool, _as_text(arguments))

    async def record(self, tool: str, arguments: JsonValue, source: str, result: str | None) -> None:
        """Keeps a call in its job's record. `result` is None for a failure.

        `source` is the tool that gave the result. It differs from `tool` when the call answers a question.
        """
        if self.store and self.job:
            call = Returned(
                "result", result or "", BUS_PREFIX + tool, _as_text(arguments), names=(BUS_PREFIX + source,)
            )
            with suppress(StoreFailed):  # the model has its result all the same
                await ResultStore(self.store.database).add_call(self.job, call, "failed" if result is None else "done")

    async def fail_job(self, tool: str, error: BridgeError) -> bool:
        """Has the job fail because `tool` cannot be reached. Gives whether the job is now ending."""
        if self.store and self.job:
            with suppress(Refused, StoreFailed):
                await self.store.update(self.job, Stop(Failure.of_tool(tool, error.cause), only="running"))
                return True
        return False


@dataclass(frozen=True, slots=True)
class Askers:
    """Finds the job behind each call, and admits or refuses it. Without a `database`, all tools are open."""

    settings: Settings
    database: Database | None

    async def admit(self, tool: ToolSettings | None, thread_id: str | None) -> Asker:
        """Who makes a call of `tool`. Raises Forbidden if they may not.

        An answer to no open question has no `tool`. It reaches no target, so anyone may send it.
        """
        is_open = tool is None or tool.open
        try:
            found = await running_on(self.database, thread_id) if self.database and thread_id else None
        except StoreFailed as error:
            log.warning("%s", error.cause)
            if not is_open:  # the cause names the store, which is not for a model's user to read
                raise StoreFailed("The job store cannot be used, so the caller is not known") from None
            found = None
        if found and not found[1].stop:
            return self._of_a_job(tool.callers if tool else None, *found)
        if is_open:
            return Asker(Origin())
        if thread_id is None:
            causes = "DeerFlow lacks the interceptor, cannot import it or, on 2.0, dropped it when a skill was toggled"
            log.warning("refused a call that names no thread: %s. %s", causes, HOW_TO_INSTALL)
            raise Forbidden(f"{NO_THREAD}: {causes}").then(HOW_TO_INSTALL)
        raise Forbidden("This tool is for the running jobs of cosmo-deerflow, and this run is none of them").then(
            "If it is, the tools server has another job_store than its host"
        )

    def _of_a_job(self, callers: tuple[str, ...] | None, store: JobStore, job: Job) -> Asker:
        label, allowed = job.caller.label, (self.settings.caller_named(name) for name in callers or ())
        name = self.settings.caller_names.get(label, label)
        if callers is not None and not any(caller and caller.label == label for caller in allowed):
            raise Forbidden(f"The caller {name} may not use this tool (job {job.id})")
        chain = job.run.chain
        return Asker(Origin(caller=name, job_id=job.id, trace_id=chain.trace_id, root_id=chain.root_id), store, job)


def _as_text(arguments: JsonValue) -> str:
    return json.dumps(arguments, sort_keys=True)
