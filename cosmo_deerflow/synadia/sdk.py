"""Every reach into the private names of Synadia's service SDK, and of the nats-py under it."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.micro.request import Request
from pydantic import ValidationError
from synadia_ai.agent_service import AgentService
from synadia_ai.agent_service.identity import SenderGate
from synadia_ai.agents import PROMPT_ENDPOINT_NAME, Envelope, ProtocolError, VerifiedSender, decode

from cosmo_deerflow.errors import BadInput, first_problem
from cosmo_deerflow.synadia.chunks import relayed_error


def is_clustered(nc: Client) -> bool:
    return bool(nc._server_info.get("cluster"))


class IncomingPrompt:
    """A request on the prompt subject, not yet read."""

    def __init__(self, request: Request, gate: SenderGate) -> None:
        self.reply_subject = request._msg.reply
        self.size = len(request.data)
        self._request = request
        self._gate = gate

    async def sender(self) -> str | None:
        """The user NKey that signed it, if one did."""
        admission = await self._gate.admit_prompt(self._request)
        if refusal := admission.rejection:
            raise relayed_error(refusal.code, f"The sender was refused: {refusal.description}").then(
                "Sign each request anew with a user NKey, and ask the operator to list that key if there is a list"
            )
        return admission.sender.id.user if isinstance(admission.sender, VerifiedSender) else None

    def take_envelope(self) -> Envelope:
        """Decodes the request and drops its bytes, which the SDK would hold for as long as the prompt lasts."""
        data, self._request._msg.data = self._request.data, b""
        try:
            return decode(data)
        except ProtocolError as error:
            if isinstance(error.__cause__, ValidationError):
                raise BadInput(f"Malformed envelope: {first_problem(error.__cause__)}") from None
            raise BadInput("The prompt is not UTF-8 text" if data else "The prompt is empty") from None


class Service(AgentService):
    """An AgentService whose handler sends the whole reply. The SDK's own refusals and errors cannot have a
    status before them or a body, and it ends a cancelled reply as a success."""

    def serve_with(self, handler: Callable[[IncomingPrompt], Awaitable[None]]) -> None:
        self._handle = handler
        self.on_prompt(lambda *_: self.stop())  # `start` needs a handler, but nothing calls this one

    async def set_joined(self, joined: bool) -> None:
        """Joins or leaves the prompt subject's queue group. Discovery, status and heartbeats go on."""
        for endpoint in self._service._endpoints if self._service else []:
            if endpoint._name == PROMPT_ENDPOINT_NAME and joined != bool(subscription := endpoint._subscription):
                if subscription is None:
                    await endpoint._start()
                    continue
                endpoint._subscription = None
                with suppress(nats_errors.Error):
                    await subscription.drain()  # `unsubscribe` would drop the requests that are on their way

    async def leave(self) -> None:
        """Takes no more requests. Unlike `stop`, lets the prompts in flight go on."""
        self._heartbeat_stop.set()
        try:
            await self.set_joined(False)
        finally:
            if self._service:
                self._service._endpoints[:] = [one for one in self._service._endpoints if one._subscription]
                with suppress(nats_errors.Error):
                    await self._service.stop()

    async def _on_prompt_request(self, request: Request) -> None:
        if request._msg.reply:
            await self._handle(IncomingPrompt(request, self._gate))
