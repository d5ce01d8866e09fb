"""The agent that a command's settings name."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from cosmo_deerflow.cli.flags import F, setting_flags
from cosmo_deerflow.cli.terminal.history import JobEntry, JobHistory
from cosmo_deerflow.cli.terminal.output import COMMAND
from cosmo_deerflow.client import Client, Job, StopResult
from cosmo_deerflow.client.nats import LOCAL_URL, NatsTransport
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.ids import is_job_id
from cosmo_deerflow.model.requests import JobRef
from cosmo_deerflow.settings.common import NatsSettings, shown
from cosmo_deerflow.synadia.remote import RemoteAgent


def agent_flags(command: F) -> F:
    """Gives a caller's command the flags that say which agent to call, and where NATS is."""
    return setting_flags(
        ["agent", "owner", "session", *NatsSettings.model_fields],
        agent="The kind of agent to call: the first part of its address. Default: {default}.",
        owner="The owner of the agent to call. Default: any, if only one matches.",
        session="The named session to call. Default: the agent that has none.",
        nats_url="NATS server, or several with commas; may hold a token or user:password. "
        f"Default: the selected context's, or else {LOCAL_URL}.",
    )(command)


def ask_command(flags: Mapping[str, object]) -> str:
    """`ask` with the flags that reach the same agent again, but with no password."""
    given = {name: str(value) for name, value in flags.items() if value}
    if "nats_url" in given and shown(given["nats_url"]) != given["nats_url"]:
        given["nats_url"] = "URL"
    return " ".join([COMMAND, *(f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in given.items())])


@dataclass(frozen=True, slots=True)
class Peer:
    """An agent that was found, a client for it, and this user's history with it."""

    agent: RemoteAgent
    client: Client
    history: JobHistory

    @classmethod
    async def find(cls, transport: NatsTransport) -> "Peer":
        agent = await transport.agent()
        return cls(agent, Client(transport), JobHistory(agent.address))

    def known(self, ref: JobRef) -> JobRef:
        """`ref` as the host can find it. For an unsigned caller, a job's id becomes the handle in the history."""
        entry = self.history.find(ref.handle) if is_job_id(ref.handle or "") and not self.agent.sender else None
        return JobRef(entry.handle) if entry else ref

    def job(self, ref: JobRef) -> Job[JsonValue]:
        return self.client.job((ref := self.known(ref)).handle, key=ref.key)

    async def delete(self, ref: JobRef) -> str:
        said = await (job := self.job(ref)).delete()
        self.history.forget(job.conversation)
        return said

    async def stop(self, ref: JobRef) -> StopResult:
        entry, stopped = self.history.find(ref.handle, ref.key), await self.job(ref).stop()
        if stopped and entry:
            self.history.save(entry.now_in("cancelled", stopped.usage))
        return stopped

    def last_job(self) -> JobEntry:
        for entry in self.history.jobs():
            return entry
        raise BadInput(f"--last: the history of this user holds no job of {self.agent.address}")
