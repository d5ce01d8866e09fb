"""The way to the agent that the settings name."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

from pydantic import SecretStr
from synadia_ai.agents import (
    Agent,
    Identity,
    NatsAgentError,
    NatsContextError,
    read_context_file,
    resolve_nats_connection_bundle,
)

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.errors import Forbidden
from cosmo_deerflow.settings.agent import slug
from cosmo_deerflow.settings.common import NatsSettings
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.synadia.client import AgentClient, address_of

LOCAL_URL = "nats://127.0.0.1:4222"  # where `start --local` listens


@dataclass(frozen=True, slots=True)
class Peer:
    """`client` is tied to the agent found, whoever else appears later. `opener` sends the first prompt, since it
    needs no new discovery for that."""

    link: NatsConnection
    opener: AgentClient
    client: AgentClient
    agent: Agent

    @property
    def address(self) -> str:
        return address_of(self.agent)

    @property
    def is_deerflow(self) -> bool:
        return self.agent.metadata.get("commands") == "cosmo-deerflow"

    @property
    def max_payload(self) -> int:
        ours = self.link.nc.max_payload
        return min(self.agent.prompt_endpoint.max_payload_bytes or ours, ours)


def nats_options(settings: NatsSettings) -> NatsSettings:
    """The settings themselves, unless they say nothing of NATS and no context is selected."""
    if not any(getattr(settings, name) for name in NatsSettings.model_fields):
        try:
            read_context_file("current")
        except NatsContextError as error:
            if "no NATS context is selected" in str(error):  # a broken one is the NatsConnection's to report
                return NatsSettings(nats_url=SecretStr(LOCAL_URL))
    return settings


async def reach(link: NatsConnection, settings: Settings, stack: AsyncExitStack) -> Peer:
    nc = await link.connect()
    # Only the owner is left open: a named session is shared, so nobody should land in one unasked.
    owner = slug(settings.owner) if settings.owner else "*"
    finder = AgentClient(nc, f"{settings.agent}.{owner}.{slug(settings.session or 'default')}")
    stack.push_async_callback(finder.aclose)
    agent = (await finder.find())[0]
    # Only where it is wanted: callers on older servers cannot sign at all.
    must_sign = agent.min_sender_trust == "signed"
    if settings.owner and not must_sign:
        return Peer(link, finder, finder, agent)
    client = AgentClient(
        nc, address_of(agent), _identity(nats_options(settings), address_of(agent)) if must_sign else None
    )
    stack.push_async_callback(client.aclose)
    return Peer(link, client if must_sign else finder, client, agent)


def _identity(options: NatsSettings, address: str) -> Identity:
    context = options.nats_context or (None if options.nats_url else "current")
    try:
        fields = read_context_file(context).fields if context else {}
        creds = options.nats_creds or fields.get("creds") or None
        nkey = None if creds else fields.get("nkey") or None
        if creds or nkey or not context:  # the SDK refuses a context with TLS files; the URL goes unused
            bundle = resolve_nats_connection_bundle(url=LOCAL_URL, creds=creds, nkey=nkey, identity="signed")
        else:
            bundle = resolve_nats_connection_bundle(context=context, identity="signed")
    except NatsAgentError:
        raise Forbidden(
            f"{address} takes only signed requests: set --nats-creds, or a --nats-context that has creds or an nkey"
        ) from None
    return Identity(signer=bundle.signer)
