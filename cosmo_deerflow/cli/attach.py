"""`cosmo-deerflow attach`."""

import logging
import re

import click
from cosmonapse import Dendrite

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.errors import BadSetting, quoted
from cosmo_deerflow.host.process import Process, serve
from cosmo_deerflow.settings.common import HostSettings, NatsSettings
from cosmo_deerflow.synadia.attached import AttachedAgent
from cosmo_deerflow.synadia.remote import full_address
from cosmo_deerflow.synapse.axon import StreamingAxon

log = logging.getLogger(__name__)


@click.command()
@click.argument("address", metavar="AGENT.OWNER.NAME")
@click.option("--neuron-id", required=True, metavar="VALUE", help="The id of the new Neuron.")
@click.option(
    "--capabilities",
    "--capability",
    multiple=True,
    metavar="NAMES",
    help="What TASKs may ask for in place of the id. Use commas, or repeat the flag.",
)
@click.option("--sign", is_flag=True, help="Sign requests with our NKey. All callers are then one sender to the agent.")
@setting_flags(
    [
        *(name for name in HostSettings.model_fields if name not in ("shared_memory", "tool_outputs")),
        *NatsSettings.model_fields,
        "synapse",
        "namespace",
    ],
    max_runs="TASKs that the agent works on at once. Default: {default}.",
    max_queue="TASKs that may wait for one of those to end. Default: {default}.",
    run_timeout_s="A TASK fails if the agent takes longer than this. Default: {default}.",
    query_timeout_s="How long a workflow has to answer the agent's question. Default: {default}.",
    drain_s="How long TASKs get to finish at shutdown. Default: {default}.",
)
def attach(address: str, capabilities: tuple[str, ...], sign: bool, **flags: object) -> None:
    """Host a Synadia agent as a Neuron."""
    settings = settings_from(flags)
    full_address(address)
    names = list(dict.fromkeys(filter(None, (name.strip() for name in ",".join(capabilities).split(",")))))
    for name in (name for name in names if not re.fullmatch(r"\S+", name) or not name.isprintable()):
        raise BadSetting(f"The capability {quoted(name)} must be one word, since it names a queue group")

    async def host(process: Process) -> None:
        namespace, neuron_id = process.namespace, settings.neuron_id
        neuron = AttachedAgent(address, settings, nc=(await process.link()).nc, sign=sign)
        agent = await neuron.find()
        if agent.info.metadata.get("neuron") == f"{namespace}.{neuron_id}":
            raise BadSetting(f"Refused a loop: {agent.address} is the Neuron {neuron_id} itself, exposed")
        synapse = await process.synapse()
        worker = Dendrite(synapse=synapse, namespace=namespace, dendrite_id=f"{neuron_id}-host", role="worker")
        worker.attach_axon(StreamingAxon(neuron_id=neuron_id, neuron=neuron, capabilities=names))
        await process.stack.enter_async_context(worker)
        process.stack.push_async_callback(neuron.drain)
        log.info("serving %s as the Neuron %s in the namespace %s", agent.address, neuron_id, namespace)
        await process.wait()

    serve(settings, host)
