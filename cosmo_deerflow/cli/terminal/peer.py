"""The agent that a command's settings name."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from cosmo_deerflow.cli.flags import setting_flags
from cosmo_deerflow.cli.terminal.history import JobEntry, JobHistory
from cosmo_deerflow.cli.terminal.output import COMMAND
from cosmo_deerflow.client import Client, StopResult
from cosmo_deerflow.client.nats import NatsTransport
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.requests import JobRef
from cosmo_deerflow.settings.common import NatsSettings, shown
from cosmo_deerflow.synadia.remote import RemoteAgent

F = TypeVar("F", bound=Callable[..., object])


def agent_flags(command: F) -> F:
    return setting_flags(["agent", "owner", "session", *NatsSettings.model_fields])(command)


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

    async def stop(self, ref: JobRef) -> StopResult:
        """The history knows the handle behind the id of a job of ours, which an unsigned caller needs."""
        entry = self.history.find(ref.handle, ref.key) if ref.handle else None
        job = self.client.job(entry.handle if entry else ref.handle, key=ref.key)
        stopped = await job.stop()
        if stopped and (entry := entry or self.history.find(key=ref.key)):
            self.history.save(entry.now_in("cancelled", stopped.usage))
        return stopped

    def last_job(self) -> JobEntry:
        for entry in self.history.jobs():
            return entry
        raise BadInput(f"--last: the history of this user holds no job of {self.agent.address}")
