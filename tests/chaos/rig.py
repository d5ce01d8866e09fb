"""Hosts as real processes, the NATS servers between them, and what a test can see of their jobs."""

import asyncio
import json
import os
import re
import secrets
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager, contextmanager

import nats
from nats.js.errors import NotFoundError

from cosmo_deerflow.deerflow import namespace_scope
from tests.chaos import ledger
from tests.chaos.routes import routes
from tests.harness.processes import Command, NatsServer, free_port

START_S = 90


async def eventually(look, timeout_s=60):
    """What the coroutine function `look` gives, once that is true."""
    async with asyncio.timeout(timeout_s):
        while not (found := await look()):
            await asyncio.sleep(0.25)
    return found


def skewed(seconds, folder):
    """The environment of a Python process whose clock is that far ahead."""
    (own := folder / f"skew{seconds}").mkdir(exist_ok=True)
    shift = f"import time\ntrue_time = time.time\ntime.time = lambda: true_time() + {seconds}\n"
    (own / "sitecustomize.py").write_text(shift)
    return {"PYTHONPATH": str(own)}


@contextmanager
def nats_cluster(program, size=3):
    ports = [free_port() for _ in range(size)]
    peers = ", ".join(f"nats://127.0.0.1:{port}" for port in ports)
    config = "server_name: n{0}\ncluster {{ name: chaos, listen: 127.0.0.1:{0}, routes: [{1}] }}"
    with ExitStack() as stack:
        nodes = [stack.enter_context(NatsServer("-js", config=config.format(p, peers), program=program)) for p in ports]
        nodes[0].child.wait_for("(?i)JetStream cluster (new )?(metadata )?leader", START_S)
        yield nodes


class Fleet:
    """Replicas that serve both sides, with the same `flags`. With `queue` they have a job_queue."""

    def __init__(self, servers, gateway, inspector, *flags, queue=False, token=False, store=None):
        self.owner = f"t{secrets.token_hex(4)}"
        self.nats_url = ",".join(server.url for server in servers)
        self.queue = f"Q{self.owner}" if queue else None
        self.store = store or os.environ["COSMO_DEERFLOW_JOB_STORE"]
        self.hosts = []
        self._inspector = inspector
        self._env = gateway.at.env | ({"DEER_FLOW_INTERNAL_AUTH_TOKEN": gateway.at.token} if token else {})
        self._env |= {"COSMO_DEERFLOW_JOB_STORE": self.store}
        self._flags = ["--nats-url", self.nats_url, "--owner", self.owner, "--namespace", self.owner, *flags]
        self._flags += ["--job-queue", self.queue] if queue else []

    @property
    def log(self):
        return "".join(host.log for host in self.hosts)

    def spawn(self, *flags, env=None):
        self.hosts.append(host := Command("start", *self._flags, *flags, env=self._env | (env or {})))
        return host

    async def start(self, *flags, env=None):
        host = self.spawn(*flags, env=env)
        await asyncio.to_thread(host.wait_for, "serving the Neuron", START_S)
        return host

    async def run(self, command):
        """The exit status of a command that takes the hosts' flags."""
        with Command(command, *self._flags, env=self._env) as child:
            status = await asyncio.to_thread(child.process.wait, 120)
            print(child.log)
            return status

    def routes(self):
        return routes(self.nats_url, self.owner)

    def close(self):
        for host in self.hosts:
            host.__exit__()

    def log_lines(self, job_id):
        """The fields of each of the job's lines in the run log."""
        lines = re.findall(rf"run trace=.* job={job_id} .*", self.log)
        return [dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines]

    @property
    def scopes(self):
        return f"agents.prompt.df.{self.owner}.default", namespace_scope(self.owner, "deerflow")

    async def threads(self):
        found = []
        for scope in self.scopes:
            found += await self._inspector.threads(scope, await ledger.jobs(self.store, scope))
        return found

    async def stored(self, *orders):
        """The one thread of each order."""
        threads = await self.threads()
        found = [[t for t in threads if any(order.mark in run.input for run in t.runs)] for order in orders]
        assert [len(own) for own in found] == [1] * len(orders), found
        return [own[0] for own in found]

    async def at_rest(self, timeout_s=60):
        """The threads, once no job is queued or running. It asks no host, so it makes none act."""
        going = []

        async def look():
            threads = await self.threads()
            going[:] = [
                thread
                for thread in threads
                if {job.state for job in thread.jobs} & {"queued", "running"}
                or {run.status for run in thread.runs} & {"pending", "running"}
            ]
            await asyncio.sleep(1 if going else 0)
            return not going and threads

        try:
            return await eventually(look, timeout_s)
        except TimeoutError:
            raise AssertionError(f"still going: {going}") from None

    async def events(self):
        """The stored events of each job, by their time."""
        found = defaultdict(list)
        for data in await self._messages(f"{self.queue}_EVENTS", "deerflow.jobs.>"):
            found[(event := json.loads(data))["job_id"]].append(event)
        return {job: sorted(events, key=lambda event: event["time"]) for job, events in found.items()}

    async def _messages(self, stream, subject):
        async with self._jetstream() as jetstream:
            found, sequence = [], 0
            while True:
                try:
                    message = await jetstream.get_msg(stream, sequence + 1, subject, next=True)
                except NotFoundError:
                    return found
                found.append(message.data)
                sequence = message.seq

    @asynccontextmanager
    async def _jetstream(self):
        nc = await nats.connect(self.nats_url.split(","))
        try:
            yield nc.jetstream(timeout=30)
        finally:
            await nc.close()
