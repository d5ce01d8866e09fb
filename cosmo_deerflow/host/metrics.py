"""The metrics port: Prometheus figures, `/healthz` and `/readyz`. Needs the `metrics` extra."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.host.health import Health
from cosmo_deerflow.jobs.reports import RunReport
from cosmo_deerflow.jobs.runtime import Runtime

DURATION_BUCKETS_S = (1, 5, 15, 60, 300, 900, 1800, 3600)


class Metrics:
    """A host's figures. A caller's label is a configured name, or `signed`, `unsigned` or `workflow`."""

    def __init__(self, runtime: Runtime, health: Health, obstacles: Callable[[], list[str]]) -> None:
        self._obstacles = obstacles
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, labels: Iterable[str] = ()) -> Counter:
            return Counter(f"cosmo_deerflow_{name}", meaning, labels, registry=registry)

        self._runs = counter("runs", "Runs that ended", ["outcome"])
        self._tokens = counter("tokens", "Model tokens of whole runs")
        self._caller_runs = counter("caller_runs", "Runs that ended, by caller", ["caller", "outcome"])
        self._caller_tokens = counter("caller_tokens", "Model tokens of whole runs, by caller", ["caller"])
        self._failures = counter("prompts_failed", "Prompts that failed outside a run", ["caller", "outcome"])
        self._durations = Histogram(
            "cosmo_deerflow_run_seconds", "From prompt to end", buckets=DURATION_BUCKETS_S, registry=registry
        )
        gauges = {
            "runs_active": ("Runs that hold a slot", lambda: runtime.limiter.taken),
            "runs_queued": ("Prompts that wait for a slot", lambda: runtime.limiter.waiting),
            "gateway_reachable": ("1 if DeerFlow answers, and takes our credentials", lambda: health.reachable),
            "ready": ("1 if /readyz gives 200", lambda: not obstacles()),
        }
        for name, (meaning, value) in gauges.items():
            Gauge(f"cosmo_deerflow_{name}", meaning, registry=registry).set_function(value)

    def count_run(self, run: RunReport) -> None:
        self._runs.labels(run.outcome).inc()
        self._tokens.inc(run.tokens or 0)
        self._caller_runs.labels(run.caller, run.outcome).inc()
        self._caller_tokens.labels(run.caller).inc(run.tokens or 0)
        self._durations.observe(run.duration_s)

    def count_failure(self, caller: str, code: str) -> None:
        self._failures.labels(caller, code.lower()).inc()

    @asynccontextmanager
    async def served(self, host: str, port: int) -> AsyncIterator[None]:
        """On the host's own event loop, so that a host that is stuck does not answer."""
        app = web.Application()
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/readyz", self._readyz)
        figures = make_aiohttp_handler(self._registry)
        app.router.add_get("/", figures)
        app.router.add_get("/metrics", figures)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                raise BadSetting(f"metrics_port: cannot listen on {host}:{port}: {error.strerror}") from None
            yield
        finally:
            await runner.cleanup()

    async def _healthz(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, _: web.Request) -> web.Response:
        obstacles = self._obstacles()
        return web.Response(text="\n".join(obstacles or ["ok"]) + "\n", status=503 if obstacles else 200)
