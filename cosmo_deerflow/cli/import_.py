"""`cosmo-deerflow import`."""

import asyncio
from contextlib import AsyncExitStack, suppress

import click

from cosmo_deerflow.cli.flags import setting_flags
from cosmo_deerflow.cli.start import host_settings, side_flags
from cosmo_deerflow.errors import Busy, Unreachable
from cosmo_deerflow.host.checks import serves_neuron
from cosmo_deerflow.host.host import agent_service, neuron_service
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.jobs.runtime import Runtime
from cosmo_deerflow.jobs.service import JobService
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.standby import Claim, why_standing_by
from cosmo_deerflow.synadia.peers import Rivals
from cosmo_deerflow.synapse.axon import CENSUS_S
from cosmo_deerflow.synapse.registry import claim_in, registers

PROGRESS_EVERY = 100  # conversations


async def _serving(process: Process, *, synadia: bool, neuron: bool) -> list[Claim]:
    """Those who serve either side. Where the bus is down, nobody does."""
    settings, claims = process.settings, []
    with suppress(Unreachable):
        if synadia:
            claims += await Rivals(await process.nats(), settings.address, is_session=False).find() or []
        if neuron:
            found = await registers(await process.synapse(), process.namespace, CENSUS_S, settings.neuron_id)
            claims += filter(None, (claim_in(register, settings.neuron_id) for register in found))
    return claims


async def _take_all(service: JobService) -> int:
    """How many conversations failed."""
    done = failed = 0
    async for error in service.importer.take_all():
        done, failed = done + (not error), failed + bool(error)
        if error:
            click.echo(f"error: {error.cause}", err=True)
        elif done % PROGRESS_EVERY == 0:
            click.echo(f"{service.store.scope}: {done} conversations so far", err=True)
    click.echo(
        f"{service.store.scope}: the job store has all jobs of {done} conversations"
        + f"; {failed} failed" * bool(failed)
    )
    return failed


async def _import(settings: Settings, *, synadia: bool, local: bool) -> int:
    async with AsyncExitStack() as stack:
        process, neuron = Process(settings, stack), serves_neuron(settings, synadia=synadia)
        runtime = Runtime(settings, process.nats)
        stack.push_async_callback(runtime.aclose)
        await runtime.database.open()
        for claim in [] if local else await _serving(process, synadia=synadia, neuron=neuron):
            if claim.group != runtime.database.id:  # an import would take its waiting jobs from it
                raise Busy(f"Another host is serving, and {why_standing_by(claim)}").then("Or stop it first")
        sides = [agent_service] * synadia + [neuron_service] * neuron
        return sum([await _take_all(side(runtime, settings, process.namespace)) for side in sides])


@click.command("import")
@side_flags
@setting_flags()
def import_(synadia: bool, local: bool, **flags: object) -> int:
    """Bring the jobs that DeerFlow holds into the job store, after an upgrade or a lost store.

    Takes the flags of `start`, and can be run again. Exits 1 if a conversation could not be read.
    """
    settings = host_settings(flags, synadia=synadia, local=local)
    return 1 if asyncio.run(_import(settings, synadia=synadia, local=local)) else 0
