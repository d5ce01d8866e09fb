"""Prometheus figures of a DeerFlow host. Needs the `metrics` extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.runs.runtime import RunReport, Runtime

DURATION_BUCKETS_S = (1, 5, 15, 60, 300, 900, 1800, 3600)


@contextmanager
def metrics(runtime: Runtime, host: str, port: int) -> Iterator[None]:
    try:
        import prometheus_client as prometheus
    except ImportError:
        raise BadSetting("metrics_port needs the `metrics` extra: pip install 'cosmo-deerflow[metrics]'") from None

    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    runs = prometheus.Counter("cosmo_deerflow_runs", "Runs that ended", ["outcome"], registry=registry)
    tokens = prometheus.Counter("cosmo_deerflow_tokens", "Model tokens of whole runs", registry=registry)
    durations = prometheus.Histogram(
        "cosmo_deerflow_run_seconds", "From prompt to end", buckets=DURATION_BUCKETS_S, registry=registry
    )
    gauges = {
        "runs_active": ("Runs that hold a slot", lambda: runtime.limiter.taken),
        "runs_queued": ("Prompts that wait for a slot", lambda: runtime.limiter.waiting),
        "gateway_reachable": (
            "1 if the last request reached DeerFlow",
            lambda: bool(runtime.gateway.http.reachable),
        ),
    }
    for name, (meaning, value) in gauges.items():
        prometheus.Gauge(f"cosmo_deerflow_{name}", meaning, registry=registry).set_function(value)

    def count(run: RunReport) -> None:
        runs.labels(run.outcome).inc()
        tokens.inc(run.tokens or 0)
        durations.observe(run.duration_s)

    runtime.on_run.append(count)
    try:
        server, _ = prometheus.start_http_server(port, host, registry)
    except OSError as error:
        raise BadSetting(f"metrics_port: cannot listen on {host}:{port}: {error.strerror}") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
