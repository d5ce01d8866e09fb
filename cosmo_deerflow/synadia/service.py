"""Synadia's AgentService, with the few things that it has no public way to do."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nats import errors as nats_errors
from nats.micro.request import Request
from pydantic import ValidationError
from synadia_ai.agent_service import AgentService, PromptStream
from synadia_ai.agents import Envelope, ProtocolError, decode

from cosmo_deerflow.errors import first_problem, one_line
from cosmo_deerflow.settings.agent import size_in_bytes


def reply_subject(stream: PromptStream) -> str:
    return str(stream._request._msg.reply)


class Service(AgentService):
    def __init__(self, *, max_payload: str, how_to_send_more: Callable[[], str], **service: Any) -> None:
        super().__init__(max_payload=max_payload, **service)
        self._limit = max_payload, size_in_bytes(max_payload)
        self._how_to_send_more = how_to_send_more

    async def leave(self) -> None:
        """Takes no more requests. Unlike `stop`, lets the prompts in flight go on."""
        self._heartbeat_stop.set()
        if self._service:
            with suppress(nats_errors.Error):
                await self._service.stop()

    async def _accept_envelope(self, request: Request) -> Envelope | None:
        """Refuses in one line, which names the way round and does not quote the request."""
        try:
            if len(request.data) <= self._limit[1]:
                return decode(request.data)
            problem = f"The request is too large: it exceeds max_payload {self._limit[0]}. {self._how_to_send_more()}"
        except ProtocolError as error:
            if isinstance(error.__cause__, ValidationError):
                problem = f"Malformed envelope: {first_problem(error.__cause__)}"
            else:
                problem = "The prompt is not UTF-8 text" if request.data else "The prompt is empty"
        await request.respond_error("400", one_line(problem))
        return None
