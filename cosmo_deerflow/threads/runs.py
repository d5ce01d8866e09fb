"""A thread's runs, each with the job that it belongs to."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.wire import RunInfo, unix_time
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.jobs import Conversation, Run
from cosmo_deerflow.model.requests import RunOptions
from cosmo_deerflow.threads import records

MAX_LISTED = 100  # DeerFlow lists no more, and has no way to page
_FOREIGN = Run(tag="", deadline=0, choice=RunOptions("flash", None, "lead_agent"))


@dataclass(frozen=True, slots=True)
class ListedRun:
    """A run as DeerFlow lists it. One that was started in DeerFlow's UI has no tag."""

    info: RunInfo
    run: Run

    @property
    def id(self) -> str:
        return self.info.run_id

    @classmethod
    def of(cls, info: RunInfo) -> "ListedRun":
        """A run that names no job is a job of its own, and answers the question before it if there is one."""
        run = records.read(Run, info.metadata) or _FOREIGN
        return cls(info, run if run.job else replace(run, job=ids.job_id_of("run", info.run_id), step="answer"))


async def list_runs(gateway: Gateway, conversation: Conversation) -> list[ListedRun]:
    """The latest first. DeerFlow's own background runs count only while they keep the thread busy."""
    listed, counts = [], Counter[str]()
    for info in reversed(await gateway.runs(conversation.thread_id)):
        if (info.active or not info.is_background) and unix_time(info.created_at) >= conversation.since:
            one = ListedRun.of(info)
            counts[one.run.job] += 1  # 0.2.0 did not number its runs
            listed.append(one if one.run.number else ListedRun(info, replace(one.run, number=counts[one.run.job])))
    return listed[::-1]


def furthest(listed: list[ListedRun], job_id: str) -> ListedRun | None:
    """The job's run with the highest number. Of two with one tag, the later is a stray."""
    return max((one for one in listed[::-1] if one.run.job == job_id), key=lambda one: one.run.number, default=None)


def has_tag(tag: str, info: RunInfo) -> bool:
    return isinstance(stored := info.metadata.get(records.MAIN), dict) and stored.get("tag") == tag
