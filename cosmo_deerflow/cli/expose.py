"""`cosmo-deerflow expose`."""

import logging

import click

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.errors import BadSetting, NotFound, quoted
from cosmo_deerflow.host.process import Process, serve
from cosmo_deerflow.settings.agent import AgentSettings, require_owner, slug
from cosmo_deerflow.settings.common import NatsSettings
from cosmo_deerflow.synadia.commands import PassThrough
from cosmo_deerflow.synadia.dendrite import SynadiaDendrite
from cosmo_deerflow.synapse.registry import census

log = logging.getLogger(__name__)

CENSUS_WAITS_S = (0.4, 2)


@click.command()
@click.argument("neuron_id")
@click.option("--agent", metavar="VALUE", help="The agent token in the subject. Default: the Neuron's id.")
@click.option("--input-key", default="prompt", show_default=True, help="The input field that gets the text.")
@click.option("--json-input", is_flag=True, help="The text is a JSON object, and that is the Neuron's whole input.")
@click.option("--description", default="", metavar="TEXT", help="What callers see of the agent in discovery.")
@setting_flags(
    [
        *(name for name in AgentSettings.model_fields if name != "agent"),
        *NatsSettings.model_fields,
        "synapse",
        "namespace",
    ],
    owner="The owner token in the subject. Required.",
    max_runs="Prompts that the Neuron works on at once. Default: {default}.",
)
def expose(
    neuron_id: str, agent: str | None, input_key: str, json_input: bool, description: str, **flags: object
) -> None:
    """Republish any Neuron on the Synapse as a Synadia agent."""
    # An `agent` from the environment or the file is DeerFlow's, and sharing it would split the traffic.
    token = agent or slug(neuron_id).replace("_", "-")
    if not token:
        raise BadSetting(f"The id {quoted(neuron_id)} makes no agent token: pass --agent")
    if json_input and input_key != "prompt":
        raise BadSetting("--json-input gives the whole input, so it does not go with --input-key")
    settings = settings_from(flags | {"agent": token})
    require_owner(settings)

    async def host(process: Process) -> None:
        synapse, namespace = await process.synapse(), process.namespace
        for wait_s in CENSUS_WAITS_S:
            if neuron_id in (found := await census(synapse, namespace, wait_s)):
                break
        else:
            absent = f"No Neuron {quoted(neuron_id)} answers in the namespace {namespace}"
            if found:
                raise NotFound(f"{absent}. Found: {', '.join(sorted(found))}")
            log.warning("%s, nor does any other; prompts will fail until it does", absent)
        adapter = SynadiaDendrite(
            synapse=synapse,
            namespace=namespace,
            nc=(await process.link()).nc,
            neuron_id=neuron_id,
            translator=PassThrough(input_key, json_input),
            description=description,
            **settings.model_dump(include=set(AgentSettings.model_fields)),
        )
        await process.stack.enter_async_context(adapter)
        await process.wait()

    serve(settings, host)
