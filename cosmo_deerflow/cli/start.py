"""`cosmo-deerflow start`."""

import getpass
import logging
from typing import Any

import click
from pydantic import SecretStr

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.host.host import Host
from cosmo_deerflow.host.local_nats import local_nats
from cosmo_deerflow.host.process import Process, serve
from cosmo_deerflow.settings.agent import require_owner, slug

log = logging.getLogger(__name__)

NATS_PORT = 4222


@click.command()
@click.option("--synadia/--no-synadia", default=True, help="With --no-synadia, serve only the Neuron.")
@click.option("--local", is_flag=True, help="Run a nats-server on loopback. Implies --shared-memory.")
@setting_flags()
def start(synadia: bool, local: bool, **flags: Any) -> None:
    """Serve DeerFlow as a Synadia agent and, with a namespace or a Synapse, as a Neuron."""
    settings = settings_from(flags)
    if local:
        if flags["nats_url"] or flags["nats_context"]:
            raise BadSetting("--local runs its own NATS: leave out --nats-url and --nats-context")
        settings.owner = settings.owner or slug(getpass.getuser()) or "local"
        settings.shared_memory = True
    if synadia:
        require_owner(settings)

    async def host(process: Process) -> None:
        if local:
            url = await process.stack.enter_async_context(local_nats(NATS_PORT, jetstream=bool(settings.object_store)))
            settings.nats_url = SecretStr(url)
            settings.nats_context = settings.nats_creds = settings.nats_ca_file = None
            log.info("NATS is at %s", url)
        await Host(process).start(synadia=synadia, neuron=not synadia or bool(settings.namespace or settings.synapse))
        await process.wait()

    serve(settings, host)
