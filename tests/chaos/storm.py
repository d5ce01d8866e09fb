"""Callers that work through a list of jobs, and the kills, pauses and delays that are dealt to all around them."""

import asyncio
import json
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import asdict, dataclass

from cosmo_deerflow.store.jobs import LEASE_S
from tests.chaos.rig import Fleet
from tests.chaos.routes import Ending
from tests.chaos.scripts import Order
from tests.harness.callers import until
from tests.harness.processes import ROOT
from tests.harness.proxy import START, Fault

LONGEST_PAUSE_S = 45
VICTIMS = [
    "caller",
    "host -9",
    "host -9",
    "host TERM",
    "host STOP",
    "host STOP",
    "requests",
    "requests",
    "NATS",
    "Gateway",
]
LATEST_REQUEST_S = 15


@dataclass
class Task:
    """An order, the way it takes, and how it ended for its caller."""

    order: Order
    fleet: Fleet
    route: str
    kind: str
    ending: Ending | None = None
    sendings: int = 0


class Callers:
    """Processes that share out the tasks. Those of a killed one are sent again by the next."""

    def __init__(self, tasks, fleets, at_once, patience_s):
        self.processes = {}  # those that are connected, by their number
        self.ended = 0
        self.crashes = []  # what a caller wrote before it ended by itself with jobs in hand
        self._at_once = at_once  # in each process
        self._waiting = deque(tasks)
        self._args = [str(patience_s), fleets[0].nats_url, *(fleet.owner for fleet in fleets)]

    async def work(self, number):
        while self._waiting:
            with tempfile.TemporaryFile() as errors:
                pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "stderr": errors}
                command = sys.executable, "-m", "tests.chaos.caller", *self._args
                process = await asyncio.create_subprocess_exec(*command, cwd=ROOT, **pipes)
                in_hand = {}
                try:
                    await self._feed(number, process, in_hand)
                finally:
                    self.processes.pop(number, None)
                    if not process.stdout.at_eof():
                        process.kill()
                    await process.wait()
                if process.returncode > 0 and in_hand:
                    errors.seek(0)
                    self.crashes.append(errors.read().decode()[-3000:])
                self._waiting.extendleft(in_hand.values())

    async def _feed(self, number, process, in_hand):
        while line := await process.stdout.readline():
            self.processes[number] = process
            if said := json.loads(line):
                in_hand.pop(said["mark"]).ending = Ending(**said["ending"])
                self.ended += 1
            while self._waiting and len(in_hand) < self._at_once:
                task = self._waiting.popleft()
                in_hand[task.order.mark] = task
                task.sendings += 1
                sent = {"owner": task.fleet.owner, "route": task.route, "order": asdict(task.order)}
                process.stdin.write(json.dumps(sent).encode() + b"\n")
            if not in_hand:
                return


class Killer:
    """Goes through VICTIMS again and again, shuffled, and starts again what it kills.

    It keeps pace with the jobs that end, since by the clock a slow machine would start nothing in time.
    Each of `hosts` is a fleet, a host of it and that host's own environment. Some reach the Gateway through `proxy`.
    """

    def __init__(self, random, callers, hosts, servers, gateway, proxy, postgres, jobs_per_kill):
        self.kills = Counter()
        self.exits = []  # the logs of hosts that ended by themselves
        self._random = random
        self._callers, self._servers, self._gateway = callers, servers, gateway
        self._hosts, self._proxy, self._postgres = hosts, proxy, postgres
        self._victims = VICTIMS + ["PostgreSQL"] * bool(postgres)
        self._jobs_per_kill = jobs_per_kill

    async def work(self, done):
        while not done.is_set():
            for victim in self._random.sample(self._victims, len(self._victims)):
                pause, pick, down_s = self._random.random(), self._random.randrange(12), self._random.random()
                due = self._callers.ended + self._jobs_per_kill
                with suppress(TimeoutError):
                    await until(lambda: self._callers.ended >= due or done.is_set(), LONGEST_PAUSE_S)  # noqa: B023
                await asyncio.sleep(pause)
                if done.is_set():
                    return
                await self._kill(victim, pick, 2 * down_s)

    async def supervise(self):
        """A host that starts while NATS or its store is away ends, and a service manager would start it again."""
        while True:
            await asyncio.sleep(0.5)
            for place in self._hosts:
                fleet, host, env = place
                if host.process.poll() is not None:
                    self.exits.append(host.log)
                    place[1] = fleet.spawn(env=env)

    async def _kill(self, victim, pick, down_s):
        if victim == "caller":
            if not (living := [process for process in self._callers.processes.values() if process.returncode is None]):
                return
            living[pick % len(living)].kill()
        elif victim == "NATS":
            (server := self._servers[pick % len(self._servers)]).stop()
            await asyncio.sleep(down_s)
            await asyncio.to_thread(server.start)
        elif victim == "Gateway":
            await self._gateway.crash()
            await asyncio.sleep(down_s)
            await self._gateway.start()
        elif victim == "PostgreSQL":
            await asyncio.to_thread(self._postgres.kill)
            await asyncio.sleep(down_s)
            await asyncio.to_thread(self._postgres.start)
        elif victim == "requests":
            for line in START, START, rb"POST \S+/cancel", rb"(GET|POST) /api/threads":
                self._proxy.on(line, Fault(hold_s=self._random.uniform(1, LATEST_REQUEST_S)))
        elif victim == "host STOP":
            (process := self._hosts[pick % len(self._hosts)][1].process).send_signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_later(LEASE_S + 2 + 2 * down_s, process.send_signal, signal.SIGCONT)
        else:
            fleet, host, env = place = self._hosts[pick % len(self._hosts)]
            host.kill() if victim == "host -9" else host.terminate()
            place[1] = fleet.spawn(env=env)
        self.kills[victim] += 1
        print(f"{time.strftime('%X')} hit: {victim}, with {self._callers.ended} jobs ended", flush=True)
