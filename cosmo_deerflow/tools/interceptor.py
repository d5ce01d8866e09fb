"""Tells cosmo-deerflow's tools server which thread a call comes from. `cosmo-deerflow tools --install` writes it.

It runs inside DeerFlow's Gateway, and needs nothing that DeerFlow lacks.
"""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any

SERVER_NAME = "bus"
THREAD_HEADER = "Cosmo-Thread"


def build() -> Callable[..., Awaitable[Any]]:
    return _with_thread


async def _with_thread(request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
    if request.server_name == SERVER_NAME:
        # Only this field is always the thread of the run's URL. Whoever starts a run can set the others.
        thread_id = import_module("langgraph.runtime").get_runtime().context["thread_id"]
        request = request.override(headers={**(request.headers or {}), THREAD_HEADER: thread_id})
    return await handler(request)
