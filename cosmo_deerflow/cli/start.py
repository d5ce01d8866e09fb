"""`cosmo-deerflow start`."""

import getpass
import logging
from collections.abc import Mapping

import click
from pydantic import SecretStr

from cosmo_deerflow.cli.flags import F, setting_flags, settings_from
from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.host.checks import serves_neuron
from cosmo_deerflow.host.host import Host
from cosmo_deerflow.host.local_nats import claimed_store, local_nats
from cosmo_deerflow.host.process import Process, serve
from cosmo_deerflow.settings.agent import require_owner, slug
from cosmo_deerflow.settings.common import shown
from cosmo_deerflow.settings.loading import Settings, default_job_store, state_folder
from cosmo_deerflow.settings.secret_files import KEY_SECRET, NATS_PORT, NATS_TOKEN, ensure_secret, published_url

log = logging.getLogger(__name__)

LOCAL_JOB_QUEUE = "DEERFLOW_JOBS"


def side_flags(command: F) -> F:
    """The two flags of `start` that are no settings, for the commands that work on its job store."""
    command = click.option("--local", is_flag=True, help="As for `start --local`.")(command)
    return click.option("--synadia/--no-synadia", default=True, help="As for `start --no-synadia`.")(command)


def host_settings(flags: Mapping[str, object], *, synadia: bool, local: bool) -> Settings:
    settings = settings_from(flags)
    if local:
        _go_local(settings, flags)
    if synadia:
        require_owner(settings)
    return settings


def _go_local(settings: Settings, flags: Mapping[str, object]) -> None:
    if flags["nats_url"] or flags["nats_context"]:
        raise BadSetting("--local runs its own NATS: leave out --nats-url and --nats-context")
    settings.owner = settings.owner or slug(getpass.getuser()) or "local"
    settings.shared_memory = True
    settings.job_queue = settings.job_queue or LOCAL_JOB_QUEUE
    settings.job_store = settings.job_store or SecretStr(default_job_store(settings))


@click.command()
@click.option("--synadia/--no-synadia", default=True, help="With --no-synadia, serve only the Neuron.")
@click.option("--local", is_flag=True, help="Run a nats-server for you alone. Implies --shared-memory and a job queue.")
@setting_flags()
def start(synadia: bool, local: bool, **flags: object) -> None:
    """Serve DeerFlow as a Synadia agent and, with a namespace or a Synapse, as a Neuron."""
    settings = host_settings(flags, synadia=synadia, local=local)

    async def host(process: Process) -> None:
        if local:
            store = process.stack.enter_context(claimed_store(state_folder() / "nats" / settings.address))
            ensure_secret(KEY_SECRET)
            token = ensure_secret(NATS_TOKEN).hex()  # it stays the same, so that clients outlive a restart
            url = await process.stack.enter_async_context(local_nats(NATS_PORT, store=store, token=token))
            url_file = process.stack.enter_context(published_url(url))
            settings.nats_url = SecretStr(shown(url))
            settings.nats_context = settings.nats_creds = settings.nats_nkey = settings.nats_ca_file = None
            log.info("NATS is at %s and keeps its streams in %s", shown(url), store)
            log.info("stock tools need its URL with the token, which is in %s", url_file)
        await Host(process).start(synadia=synadia, neuron=serves_neuron(settings, synadia=synadia), local=local)
        await process.wait()

    serve(settings, host)
