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
from cosmo_deerflow.errors import BadInput, NotFound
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
        """The host knows the job of an unsigned request only by its handle, which the history has for its id."""
        entry = self.history.find(ref.handle, ref.key)
        try:
            stopped = await self.client.job(ref.handle, key=ref.key).stop()
        except NotFound:
            if not (entry and ref.handle == entry.id != entry.handle):
                raise
            stopped = await self.client.job(entry.handle).stop()
        if stopped and entry:
            self.history.save(entry.now_in("cancelled", stopped.usage))
        return stopped

    def last_job(self) -> JobEntry:
        for entry in self.history.jobs():
            return entry
        raise BadInput(f"--last: the history of this user holds no job of {self.agent.address}")
