"""`cosmo-deerflow attach`."""

import logging
from typing import Any

import click
from cosmonapse import Dendrite

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.host.process import Process, serve
from cosmo_deerflow.settings.common import HostSettings, NatsSettings
from cosmo_deerflow.synadia.client import address_of, checked_address
from cosmo_deerflow.synadia.relay import Relay
from cosmo_deerflow.synapse.axon import StreamingAxon
from cosmo_deerflow.synapse.sizes import DEV

log = logging.getLogger(__name__)


@click.command()
@click.argument("address", metavar="AGENT.OWNER.NAME")
@click.option("--neuron-id", required=True, metavar="VALUE", help="The id of the new Neuron.")
@setting_flags(
    [
        *(name for name in HostSettings.model_fields if name not in ("shared_memory", "tool_outputs")),
        *NatsSettings.model_fields,
        "synapse",
        "namespace",
    ]
)
def attach(address: str, **flags: Any) -> None:
    """Host a Synadia agent as a Neuron."""
    settings = settings_from(flags)
    checked_address(address)

    async def host(process: Process) -> None:
        namespace, neuron_id = process.namespace, settings.neuron_id
        relay = Relay(address, (await process.link()).connect, settings, DEV)
        [agent, *_] = await (await relay.client()).find()
        if agent.metadata.get("neuron") == f"{namespace}.{neuron_id}":
            raise BadSetting(f"Refused a loop: {address_of(agent)} is the Neuron {neuron_id} itself, exposed")
        synapse = await process.synapse()
        worker = Dendrite(synapse=synapse, namespace=namespace, dendrite_id=f"{neuron_id}-host", role="worker")
        worker.attach_axon(StreamingAxon(neuron_id=neuron_id, neuron=relay))
        await process.stack.enter_async_context(worker)
        process.stack.push_async_callback(relay.drain)
        log.info("serving %s as the Neuron %s in the namespace %s", address_of(agent), neuron_id, namespace)
        await process.wait()

    serve(settings, host)
