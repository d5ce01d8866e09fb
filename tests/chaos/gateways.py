"""Gateways that a test may kill, and what they hold afterwards.

A real one is named by TEST_CHAOS_URL, TEST_CHAOS_COMMAND (runs it in the foreground) and TEST_CHAOS_MODEL_URL (its
scripted model, for `GET /calls`). Its login is that of the other tests. The tests replace its MCP servers.
"""

import asyncio
import json
import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import httpx
import pytest

from cosmo_deerflow.model.jobs import Job, Run
from cosmo_deerflow.threads import records
from tests.harness.gateways import LOGIN, REAL_LOGIN, REAL_TOKEN, TOKEN, GatewayAt
from tests.harness.processes import Child

REAL_URL = os.environ.get("TEST_CHAOS_URL")
REAL = pytest.param("real", marks=pytest.mark.skipif(not REAL_URL, reason="TEST_CHAOS_URL is not set"))
ONE_STAND_IN = pytest.mark.parametrize("deerflow", ["v2.1", REAL], indirect=True)
"""For long tests in which DeerFlow's version plays no part."""
PAGE = 500


class StandIn:
    """The stand-in, on the test's own event loop."""

    def __init__(self, gateway):
        self.at = GatewayAt(gateway.url, LOGIN, token=TOKEN)
        self.model_url = gateway.url
        self.crash, self.shut_down, self.start = gateway.crash, gateway.shutdown, gateway.restart
        self.stall_next_run = partial(gateway.stall_next_run, "start")


class RealGateway:
    """A DeerFlow process."""

    def __init__(self):
        self.at = GatewayAt(REAL_URL, REAL_LOGIN, is_real=True, token=REAL_TOKEN)
        self.model_url = os.environ.get("TEST_CHAOS_MODEL_URL")
        self.child = None

    async def start(self):
        self.child = self.child or Child(*shlex.split(os.environ["TEST_CHAOS_COMMAND"]))
        async with httpx.AsyncClient() as http, asyncio.timeout(180):
            while self.child.process.poll() is None:
                with suppress(httpx.TransportError):
                    if (await http.get(f"{self.at.url}/health")).is_success:
                        return
                await asyncio.sleep(0.2)
        raise AssertionError(f"the Gateway did not start:\n{self.child.log}")

    def stall_next_run(self):
        """Its first run after a start is slow by itself."""

    async def crash(self):
        self.close()

    async def shut_down(self):
        self.child.terminate()
        await asyncio.to_thread(self.child.process.wait, 90)
        self.close()

    def close(self):
        child, self.child = self.child, None
        if child:
            child.__exit__()


@dataclass(frozen=True)
class StoredRun:
    id: str
    status: str
    record: Run
    input: str


@dataclass(frozen=True)
class StoredThread:
    """A conversation's jobs, and its runs from the oldest on."""

    id: str
    jobs: list[Job]
    runs: list[StoredRun]

    @property
    def steps(self):
        return [run.record.step for run in self.runs]


class Inspector:
    """Reads a Gateway directly, as its admin and with its token."""

    def __init__(self, gateway):
        self._gateway = gateway
        fresh = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.AsyncClient(base_url=gateway.at.url, timeout=90, limits=fresh)
        self._anonymous = httpx.AsyncClient(base_url=gateway.at.url, timeout=90, limits=fresh)

    async def __aenter__(self):
        username, password = self._gateway.at.login
        await self.call("POST", "/api/v1/auth/login/local", data={"username": username, "password": password})
        return self

    async def __aexit__(self, *_):
        await self._http.aclose()
        await self._anonymous.aclose()

    async def call(self, method, path, user=None, **request):
        http, headers = self._http, {"X-CSRF-Token": self._http.cookies.get("csrf_token", "")}
        if user:
            http, headers = self._anonymous, {"X-CSRF-Token": "x", "Cookie": "csrf_token=x"}
            headers |= {"X-DeerFlow-Internal-Token": self._gateway.at.token, "X-DeerFlow-Owner-User-Id": user}
        response = (await http.request(method, path, headers=headers, **request)).raise_for_status()
        return response.json() if response.content else None

    async def takes_the_token(self):
        """On 2.0 a user cannot change their own thread with it, so a host that has it refuses to serve."""
        thread = f"/api/threads/{(await self.call('POST', '/api/threads', 'probe', json={}))['thread_id']}"
        with suppress(httpx.HTTPStatusError):
            await self.call("PATCH", thread, "probe", json={"metadata": {}})
            return True
        return False

    async def cancel(self, thread_id, run_id):
        await self.call("POST", f"/api/threads/{thread_id}/runs/{run_id}/cancel")

    async def has_calls(self, count, *orders):
        """Waits until the model has been called so often for each order."""
        async with asyncio.timeout(90):
            for order in orders:
                while await self.model_calls(order.mark) < count:
                    await asyncio.sleep(0.1)

    async def model_calls(self, mark):
        return (await self._anonymous.get(f"{self._gateway.model_url}/calls", params={"with": mark})).json()

    async def search(self, metadata, user=None):
        found = {}
        for offset in range(0, 100 * PAGE, PAGE):
            body = {"metadata": metadata, "limit": PAGE, "offset": offset}
            page = await self.call("POST", "/api/threads/search", user, json=body)
            found |= {thread["thread_id"]: thread["metadata"] for thread in page}
            if len(page) < PAGE:
                return found

    async def threads(self, scope, jobs):
        """The threads of those jobs, and any other of the scope's that the login has."""
        places = {(None, thread_id): [] for thread_id in await self.search({records.SCOPE: scope})}
        for job in jobs:
            places.setdefault((job.conversation.user, job.conversation.thread_id), []).append(job)
        return [StoredThread(place[1], own, await self._runs(*place)) for place, own in places.items()]

    async def _runs(self, user, thread_id):
        return [
            StoredRun(run["run_id"], run["status"], records.read(Run, run["metadata"]), json.dumps(run["kwargs"]))
            for run in reversed(await self.call("GET", f"/api/threads/{thread_id}/runs", user))
        ]
