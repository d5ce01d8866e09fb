"""`cosmo-deerflow demo`: a NATS, a Gateway and a host of our own, for the tour to call."""

import asyncio
import logging
import secrets
import signal
from contextlib import AsyncExitStack
from typing import Any

import click
from cosmonapse import Dendrite
from pydantic import SecretStr

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.cli.tour import Tour
from cosmo_deerflow.client import Client
from cosmo_deerflow.client.nats import NatsTransport
from cosmo_deerflow.errors import BridgeError, LoginFailed, Unreachable
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.host.host import Host
from cosmo_deerflow.host.local_nats import local_nats
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.settings.common import shown
from cosmo_deerflow.settings.gateway import GatewaySettings
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.testing import StandInGateway

DEERFLOW_SETTINGS = (*GatewaySettings.model_fields, "model", "assistant")
# All the prompts are one person's, so DeerFlow's memory carries nothing from one caller to another.
OWN_SETTINGS = {
    "owner": "demo",
    "namespace": "demo",
    "shared_memory": True,
    "drain_s": 0,
    "job_store": "sqlite:///:memory:",
}
CHECK_S = 5


async def _require_deerflow(settings: Settings) -> None:
    """Raises unless DeerFlow answers. A host would start without it, but there would be nothing to show."""
    gateway = Gateway(settings)
    try:
        await asyncio.wait_for(gateway.models(), CHECK_S)
    except LoginFailed:
        raise
    except (BridgeError, TimeoutError) as error:
        cause = error if isinstance(error, BridgeError) else Unreachable(f"{settings.deerflow_origin} does not answer")
        raise cause.then("Start DeerFlow, or give no DeerFlow URL to use the stand-in") from None
    finally:
        await gateway.aclose()


async def _run(given: Settings) -> bool:
    async with AsyncExitStack() as stack:
        is_real = "deerflow_url" in given.model_fields_set
        if is_real:
            # A deployment's other settings, such as its NATS or its session, must not reach the demo.
            settings = Settings.model_validate(given.model_dump(include=set(DEERFLOW_SETTINGS)) | OWN_SETTINGS)
            await _require_deerflow(settings)
            click.echo(f"DeerFlow: {settings.deerflow_origin}")
        else:
            # 2.1 wraps the user's text in marker lines, which would clutter the script's echoes.
            gateway = await stack.enter_async_context(StandInGateway(version="2.0"))
            settings = Settings.model_validate({"deerflow_url": gateway.url} | OWN_SETTINGS)
            click.echo("DeerFlow: a scripted stand-in, with no model. Pass --deerflow-url to use a real one.")
        nats_url = await stack.enter_async_context(local_nats(token=secrets.token_hex(32)))
        settings.nats_url = SecretStr(nats_url)
        click.echo(f"NATS:     {shown(nats_url)}, started for this demo")
        process = Process(settings, stack)
        await Host(process).start(synadia=True, neuron=True)
        orchestrator = Dendrite(synapse=await process.synapse(), namespace=process.namespace, heartbeat_s=0)
        await stack.enter_async_context(orchestrator)
        on_dendrite = await stack.enter_async_context(Client.on(orchestrator, settings.neuron_id))
        over_nats = await stack.enter_async_context(Client(NatsTransport(settings)))
        return await Tour(on_dendrite, over_nats, settings, is_scripted=not is_real).run()


async def _run_until_signalled(given: Settings) -> bool:
    """Runs the demo, and tidies up at a signal. Our `nats-server` has its own session, and would outlive us."""
    running = asyncio.create_task(_run(given))
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    return await running


@click.command()
@setting_flags(DEERFLOW_SETTINGS, deerflow_url="DeerFlow's Gateway, or the proxy in front of it. Default: a stand-in.")
def demo(**flags: Any) -> int:
    """Show a cosmonapse dispatch and Synadia prompts, with no set-up. Exits 1 if a step fails.

    Uses DeerFlow if a flag, the environment or the config file gives its URL, and a scripted stand-in otherwise.
    """
    logging.getLogger(Host.__module__).setLevel(logging.ERROR)  # its warnings are for an operator with many callers
    try:
        return 0 if asyncio.run(_run_until_signalled(settings_from(flags))) else 1
    except asyncio.CancelledError:
        raise click.Abort from None
