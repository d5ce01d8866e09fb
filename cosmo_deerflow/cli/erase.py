"""`cosmo-deerflow erase`."""

import asyncio
import sys
from contextlib import AsyncExitStack

import click

from cosmo_deerflow.cli.flags import setting_flags
from cosmo_deerflow.cli.start import host_settings, side_flags
from cosmo_deerflow.cli.terminal.options import word
from cosmo_deerflow.host.checks import serves_neuron
from cosmo_deerflow.host.host import agent_service, neuron_service
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.jobs.erasing import WHAT_STAYS
from cosmo_deerflow.jobs.runtime import Runtime
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.settings.loading import Settings


def _caller(name: str, settings: Settings) -> Caller:
    if not (caller := settings.caller_named(name)):
        raise click.UsageError(f"There is {settings.no_such_caller(name)}")
    return caller


async def _erase(settings: Settings, caller: Caller, user: str | None) -> int:
    async with AsyncExitStack() as stack:
        process = Process(settings, stack)
        runtime = Runtime(settings, process.nats)
        stack.push_async_callback(runtime.aclose)
        await runtime.accounts.identify()
        service = (neuron_service if caller.is_workflow else agent_service)(runtime, settings, process.namespace)
        return await service.eraser.erase_caller(caller, user)


@click.command()
@click.argument("name", metavar="CALLER", callback=word)
@click.option("--user", callback=word, help="With the CALLER `workflow`: erase only this `user` of its TASKs.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@side_flags
@setting_flags()
def erase(name: str, user: str | None, yes: bool, synadia: bool, local: bool, **flags: object) -> None:
    """Stop and erase all of a caller's conversations, here and in DeerFlow, and the caller's memory.

    CALLER is a name under [callers], a public NKey, `workflow` or `unsigned`. Takes the flags of `start`.
    """
    settings = host_settings(flags, synadia=synadia, local=local)
    caller = _caller(name, settings)
    if user and not caller.is_workflow:
        raise click.UsageError("--user is for the CALLER `workflow`")
    if not (serves_neuron(settings, synadia=synadia) if caller.is_workflow else synadia):
        raise click.UsageError(f"With these flags `start` serves no such caller as {name}: check --namespace")
    if settings.session and not caller.is_workflow:
        raise click.UsageError("A named session's conversation is all its callers', so it is no one's to erase")
    who = f"the user {user}" if user else name
    if not yes:
        click.echo(f"Erase every conversation of {who}, and their memory, for good? [y/N] ", nl=False, err=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise click.ClickException("Nothing was erased. To erase without a question, pass --yes")
    count = asyncio.run(_erase(settings, caller, user))
    memory = "Their memory is erased." if settings.deerflow_token else "The login's shared memory is not touched."
    click.echo(f"Erased {count} conversations of {who}. {memory} Their token totals stay. {WHAT_STAYS}")
