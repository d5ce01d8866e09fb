"""What `start` and `doctor` check of a set-up. Each check raises an error that says what to do."""

import asyncio
import secrets
from contextlib import suppress

from nats import errors as nats_errors

from cosmo_deerflow.bus.connection import NatsConnection, confirm
from cosmo_deerflow.errors import BadSetting, BridgeError, nearest, quoted
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.jobs.runtime import Runtime
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.threads.accounts import TOKEN_PLACE

CROSSING_S = 0.3


def serves_neuron(settings: Settings, *, synadia: bool) -> bool:
    return not synadia or bool(settings.namespace or settings.synapse)


def needs_privacy(settings: Settings, *, synadia: bool, neuron: bool) -> bool:
    """Whether callers are served who must not share a memory. Those of a named session share all."""
    return not settings.shared_memory and (neuron or (synadia and not settings.session))


def require_token_for_accounts(settings: Settings) -> None:
    named = [name for name, caller in settings.callers.items() if caller.deerflow_user]
    if named and not settings.deerflow_token:
        raise BadSetting(f"callers.{named[0]}.deerflow_user needs deerflow_token, which is not set").then(TOKEN_PLACE)


async def require_neuron_apart(process: Process, *, synadia: bool) -> None:
    """A TASK is not signed, so whoever can reach the Neuron gets round any list of senders."""
    settings = process.settings
    if not (settings.allowed_senders or settings.callers):
        return
    if not process.synapse_shares_link:
        other = await process.synapse_link() if synadia else None
        link = other and await process.link()
        if not (link and other and other.login in (None, link.login) and await _reaches(link, other)):
            return
    listing = "allowed_senders" if settings.allowed_senders else "[callers]"
    raise BadSetting(
        f"With {listing}, the Neuron cannot be served on the same NATS connection: unlisted senders could call it"
    ).then(
        "Serve it apart, with --synapse URL of another server or NATS account, or from a second "
        f"`start --no-synadia` that has a NATS login of its own and no {listing}. Or leave out namespace"
    )


async def _reaches(sender: NatsConnection, receiver: NatsConnection) -> bool:
    """Two URLs may name one server, or two servers of one cluster."""
    subscription = await receiver.nc.subscribe(receiver.nc.new_inbox())
    try:
        await confirm(receiver.nc)
        for _ in range(3):  # a cluster takes a moment to learn of a subscription
            await sender.nc.publish(subscription.subject)
            with suppress(nats_errors.TimeoutError):
                await subscription.next_msg(CROSSING_S / 3)
                return True
        return False
    finally:
        await subscription.unsubscribe()


async def require_jetstream(link: NatsConnection) -> None:
    try:
        await link.jetstream().account_info()
    except nats_errors.Error:
        raise BadSetting("job_queue needs JetStream, which does not answer: run nats-server with -js") from None


async def require_search(runtime: Runtime) -> None:
    """An import, and a named session, find their threads by metadata."""
    gateway, thread_id = runtime.accounts.service, f"cp-{secrets.token_hex(16)}"
    await gateway.create_thread(thread_id, {"cosmo_probe": thread_id})
    try:
        found = await gateway.search({"cosmo_probe": thread_id}, limit=1)
    finally:
        with suppress(BridgeError):
            await gateway.delete_thread(thread_id)
    if not found:
        raise BadSetting(
            "DeerFlow's thread search never matches, as with its in-memory back end, "
            "so jobs that the job store lacks cannot be imported"
        ).then("Set database.backend to sqlite or postgres in its config.yaml")


async def require_assistants(runtime: Runtime) -> None:
    """A custom agent is one DeerFlow user's, so each must belong to a user whom callers can be."""
    settings, accounts = runtime.settings, runtime.accounts
    wanted = [name for name in (settings.assistant, *(settings.allowed_assistants or ())) if name != "lead_agent"]
    if not wanted:
        return
    users = {caller.deerflow_user for caller in settings.callers.values() if accounts.uses_token} - {None}
    lists = await asyncio.gather(accounts.service.assistants(), *(accounts.client(user).assistants() for user in users))
    known = {name for names in lists for name in names}
    for name in wanted:
        if name.lower().replace("_", "-") not in known:  # as DeerFlow reads it
            hint = "; with deerflow_token, only a caller's deerflow_user has custom agents" * accounts.uses_token
            raise BadSetting(f"DeerFlow has no assistant {quoted(name)}{nearest(name, known) or hint}").then(
                "Make it in DeerFlow, or correct `assistant` or `allowed_assistants`"
            )
