"""A host in the test's own process, with a log of its own."""

import asyncio
import logging
import re
from contextvars import ContextVar

from cosmo_deerflow.host.host import Host
from cosmo_deerflow.settings.loading import load_settings
from tests.harness.callers import calling, orchestrating, until

_current = ContextVar("host", default=None)  # every task that a host starts inherits it


class EmbeddedHost(logging.Handler):
    """What `start` runs. `stop` drains it, as SIGTERM would."""

    def __init__(self, settings, synadia=True):
        super().__init__()
        self.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        self.settings = load_settings(settings)
        self.owner, self.namespace = self.settings.owner, self.settings.namespace
        self.nats_url = settings["nats_url"]
        self.log = ""
        self._given, self._synadia = settings, synadia
        self._stopping = asyncio.Event()

    def emit(self, record):
        if _current.get() is self:
            self.log += self.format(record) + "\n"

    async def wait_for(self, pattern, timeout_s=30):
        try:
            return await until(lambda: re.search(pattern, self.log), timeout_s)
        except TimeoutError:
            raise AssertionError(f"no {pattern!r} in:\n{self.log}") from None

    def caller(self, **connect):
        return calling(self.nats_url, self.settings.agent, self.owner, **connect)

    def orchestrator(self):
        return orchestrating(self.nats_url, self.namespace or "dev")

    async def stop(self):
        self._stopping.set()
        done, _ = await asyncio.wait([self._serving], timeout=self.settings.drain_s + 30)
        assert done, f"the host does not end:\n{self.log}"
        self._serving.result()

    async def _serve(self, started):
        _current.set(self)
        logging.getLogger("cosmo_deerflow").setLevel(logging.INFO)
        logging.getLogger().addHandler(self)
        try:
            async with Host.serve(synadia=self._synadia, **self._given) as self.host:
                started.set_result(None)
                await self._stopping.wait()
        finally:
            logging.getLogger().removeHandler(self)

    async def __aenter__(self):
        started = asyncio.Future()
        self._serving = asyncio.create_task(self._serve(started))
        done, _ = await asyncio.wait([started, self._serving], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
        return self

    async def __aexit__(self, *_):
        await self.stop()
