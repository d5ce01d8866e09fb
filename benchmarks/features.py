"""Times each feature, small and large, through each interface and at the Gateway alone."""

import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import nkeys
import uvloop
from aiohttp import web
from cosmonapse import Axon, Dendrite, connect_synapse

from benchmarks import report, rig
from benchmarks.callers import SynadiaCaller, WorkflowCaller, logged_in
from benchmarks.interfaces import REPORT, GatewayAlone, Interface, ThroughAsk, ThroughClient, Work
from cosmo_deerflow import Client
from cosmo_deerflow.model.requests import Schema

MIB = 1 << 20
BUCKET = "uploads"
Timed = Callable[[], Awaitable[None]]


@dataclass
class Bench:
    """What a feature's set-up may use. With `deerflow_home`, the Gateway is a real one."""

    way: Interface
    scratch: Path
    saved: Path  # where the interfaces put the files that they fetch
    deerflow_home: Path | None


def _words(chars: int) -> str:
    """Text that no earlier round has sent."""
    vocabulary = ["".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=random.randint(2, 9))) for _ in range(500)]
    return " ".join(random.choices(vocabulary, k=chars // 5))[:chars]


def _report(size: int, sources: int) -> str:
    """Markdown with paragraphs of 500 characters, code after each fiftieth, and its citations spread evenly."""
    words = _words(size)
    paragraphs = [words[at : at + 500].strip() for at in range(0, size, 500)]
    for at in range(0, len(paragraphs), 50):
        paragraphs[at] += "\n\n```sh\ncurl https://api.example/v1\n```\n\nRun `curl` again."
    for number in range(sources):
        paragraphs[number * len(paragraphs) // sources] += f" [citation:Page](https://{number}.example/a?b=1)"
    return "\n\n".join(paragraphs)


def _play(*replies: object) -> str:
    return f"@play {json.dumps(replies)}"


def _running(bench: Bench, work: Work, expected: str) -> Timed:
    async def run() -> None:
        _, text = await bench.way.run(work)
        assert expected in text, text[-500:]

    return run


async def prompt(bench: Bench, tokens: int) -> Timed:
    return _running(bench, Work(f"@tokens {tokens}"), f"w{tokens - 1} ")


async def question(bench: Bench, chars: int) -> Timed:
    return _running(bench, Work(f"{_words(chars)} @ask", answer=f"{_words(chars)} @tokens 20"), "w19 ")


async def schema(bench: Bench, rows: int) -> Timed:
    row: Schema = {"type": "object", "properties": {"name": {"type": "string"}, "staff": {"type": "integer"}}}
    data = json.dumps([{"name": f"firm{number}", "staff": number} for number in range(rows)])
    return _running(bench, Work(_play({"text": data}), schema={"type": "array", "items": row}), f"firm{rows - 1}")


async def evidence(bench: Bench, quotes: int) -> Timed:
    facts = [f"Firm {number} has {7 * number + 1} employees" for number in range(quotes)]
    (file := bench.scratch / "filing.txt").write_text("".join(f"{_words(20_000)}. {fact}.\n" for fact in facts))
    claims = [{"field": f"/{at}", "source": file.name, "quote": fact} for at, fact in enumerate(facts)]
    reply = json.dumps({"data": [7 * number + 1 for number in range(quotes)], "evidence": claims})
    work = Work(_play({"text": reply}), file=file, schema={"type": "array"}, evidence="require")
    return _running(bench, work, str(7 * quotes - 6))


async def file_in(bench: Bench, size: int) -> Timed:
    (file := bench.scratch / "data.bin").write_bytes(os.urandom(size))
    return _running(bench, Work("@tokens 1", file=file), "w0 ")


async def file_out(bench: Bench, size: int, *, sources: int = 0, is_again: bool = False) -> Timed:
    """A real DeerFlow refuses to write a large file, so a small one is written over in its folder."""
    job, _ = await bench.way.run(Work(f"@artifact {1 if bench.deerflow_home else size >> 10}"))
    if home := bench.deerflow_home:
        file = max(home.glob("users/*/threads/*/user-data/outputs/report.md"), key=os.path.getmtime)
        file.write_text(_report(size, sources or 1 + size // 50_000))
    presenting = Work(
        _play({"calls": [["present_files", {"filepaths": [REPORT]}]]}, {"text": "Done."}), after=job, saves=True
    )
    job, _ = await bench.way.run(presenting)

    async def fetch() -> None:
        for earlier in bench.saved.iterdir():
            earlier.unlink()
        await (bench.way.result(job, saves=True) if is_again else bench.way.run(presenting))
        assert (bench.saved / "report.md").stat().st_size >= size

    return fetch


async def tool_call(bench: Bench, chars: int) -> Timed:
    calling = _play({"calls": [["bus_echo", {"prompt": str(chars)}]]}, {"text": "Done."})
    return _running(bench, Work(calling), "Done.")


async def page(bench: Bench, limit: int) -> Timed:
    for _ in range(limit - await bench.way.list(limit)):
        await bench.way.run(Work("@tokens 1"))

    async def list_jobs() -> None:
        assert await bench.way.list(limit) == limit

    return list_jobs


async def result(bench: Bench, chars: int) -> Timed:
    job, _ = await bench.way.run(Work(text := _words(chars).strip()))

    async def fetch() -> None:
        assert text in await bench.way.result(job, saves=False)

    return fetch


FEATURES: dict[str, tuple[Callable[[Bench, int], Awaitable[Timed]], dict[str, int]]] = {
    "prompt": (prompt, {"20 tokens": 20, "5,000 tokens": 5000}),
    "question": (question, {"a line": 50, "50 KB each way": 50_000}),
    "schema": (schema, {"1 row": 1, "300 rows": 300}),
    "evidence": (evidence, {"1 quote in 20 KB": 1, "100 quotes in 2 MB": 100}),
    "file in": (file_in, {"1 KiB": 1024, "45 MiB": 45 * MIB}),
    "file out": (file_out, {"1 KiB": 1024, "45 MiB": 45 * MIB}),
    "file again": (partial(file_out, is_again=True), {"1 KiB": 1024, "45 MiB": 45 * MIB}),
    "sources": (partial(file_out, sources=20_000), {"20,000 in 45 MiB": 45 * MIB}),
    "tool call": (tool_call, {"100 bytes": 100, "500 KB": 500_000}),
    "list": (page, {"5 jobs": 5, "200 jobs": 200}),
    "result": (result, {"100 bytes": 100, "100 KB": 100_000}),
}


async def _echo(input: dict[str, object], _: object) -> dict[str, object]:
    return {"response": "x" * int(str(input["prompt"]))}


async def _bare_tool(request: web.Request) -> web.Response:
    """The least MCP server that has the same tool."""
    if "id" not in (asked := await request.json()):
        return web.Response(status=202)
    params = asked.get("params", {})
    tool = {"name": "echo", "inputSchema": {"type": "object", "properties": {"prompt": {"type": "string"}}}}
    about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bare", "version": "1"}}
    results = {
        "initialize": {"protocolVersion": params.get("protocolVersion"), **about},
        "tools/list": {"tools": [tool]},
    }
    if asked["method"] == "tools/call":
        results["tools/call"] = {"content": [{"type": "text", "text": "x" * int(params["arguments"]["prompt"])}]}
    return web.json_response({"jsonrpc": "2.0", "id": asked["id"], "result": results.get(asked["method"], {})})


@asynccontextmanager
async def _interfaces(gateway: dict[str, str], home: Path, saved: Path) -> AsyncIterator[dict[str, Interface]]:
    """One host serves the Neuron and the tools. Another serves a caller who signs, as a list over NATS needs."""
    seed = nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER)
    key, (nats_port, tools_port, bare_port) = nkeys.from_seed(bytearray(seed)).public_key.decode(), rig.free_ports(3)
    url, context = f"nats://127.0.0.1:{nats_port}", home / ".config/nats/context/bench.json"
    context.parent.mkdir(parents=True)
    (home / "seed").write_bytes(seed)
    context.write_text(json.dumps({"url": url, "nkey": str(home / "seed")}))
    os.environ["NATS_CONFIG_HOME"] = str(context.parents[1])
    users = f"accounts: {{A: {{jetstream: enabled, users: [{{nkey: {key}}}, {{user: a, password: a}}]}}}}"
    (home / "nats.conf").write_text(f'{users}\nno_auth_user: a\njetstream: {{store_dir: "{home}"}}')
    (home / "tools.toml").write_text('tools_token = "bench"\ntools.echo = {neuron = "echo", open = true}')
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(rig.child("nats-server", "-a", "127.0.0.1", "-p", str(nats_port), "-c", str(home / "nats.conf")))
        await rig.until_listening(nats_port)
        (echo := Dendrite(synapse=await connect_synapse(url), namespace="bench")).attach_axon(
            Axon(neuron_id="echo", neuron_fn=_echo)
        )
        stack.push_async_callback(echo.synapse.close)
        await enter(echo)
        (app := web.Application()).add_routes([web.post("/mcp", _bare_tool)])
        await (runner := web.AppRunner(app)).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", bare_port).start()
        tools = ["--config-file", str(home / "tools.toml"), "--tools-port", str(tools_port)]
        await enter(
            rig.host("ours", url, gateway, "--no-synadia", "--namespace=bench", f"--object-store={BUCKET}", *tools)
        )
        dendrite = (await enter(WorkflowCaller.open(url, "bench"))).dendrite
        address, _ = await enter(rig.host("ours", url, gateway, f"--allowed-senders={key}", f"--object-store={BUCKET}"))
        await enter(SynadiaCaller.open(url, address))
        alone, owner = GatewayAlone(await enter(logged_in(gateway)), saved), address.split(".")[1]
        servers = {
            name: {"type": "http", "url": f"http://127.0.0.1:{port}/mcp", "headers": {"Authorization": "bench"}}
            for name, port in (("bus", tools_port), ("bare", bare_port))
        }
        await alone.call("PUT", "mcp/config", json={"mcp_servers": servers})
        stack.push_async_callback(alone.call, "PUT", "mcp/config", json={"mcp_servers": {}})
        yield {
            "Gateway": alone,
            "NATS": ThroughClient(await enter(Client.connect(nats_context="bench", owner=owner)), saved),
            "Dendrite": ThroughClient(await enter(Client.on(dendrite, object_store=BUCKET)), saved),
            "ask": ThroughAsk(["--nats-context=bench", f"--owner={owner}"], home, saved),
        }


async def measure(names: list[str], rounds: int, deerflow_home: Path | None) -> None:
    async with AsyncExitStack() as stack:
        home, saved = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        gateway = await stack.enter_async_context(rig.gateway(real=deerflow_home is not None, version="2.1"))
        ways = await stack.enter_async_context(_interfaces(gateway, home, saved))
        click.echo(f"| Feature, ms | {' | '.join(ways)} | The slower `Client` against the Gateway |")
        click.echo("| --- " * (len(ways) + 2) + "|")
        for name in names:
            prepare, sizes = FEATURES[name]
            for label, size in sizes.items():
                work = {way: await prepare(Bench(ways[way], home, saved, deerflow_home), size) for way in ways}
                took: dict[str, list[float]] = {way: [] for way in ways}
                for _ in range(1 + rounds):  # the first warms up
                    for way in random.sample(list(ways), len(ways)):
                        began = time.perf_counter()
                        await work[way]()
                        took[way].append(1000 * (time.perf_counter() - began))
                medians = {way: statistics.median(times[1:]) for way, times in took.items()}
                ratio = max(medians["NATS"], medians["Dendrite"]) / medians["Gateway"]
                cells = " | ".join(report.cell([median]) for median in medians.values())
                click.echo(f"| {name.capitalize()}, {label} | {cells} | {ratio:.1f} |")


@click.command()
@click.option("--rounds", default=7, show_default=True, type=click.IntRange(1))
@click.option("--only", multiple=True, type=click.Choice(list(FEATURES)), help="Time just this feature.")
@click.option(
    "--deerflow-home",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help=f"The DEER_FLOW_HOME of the Gateway in {', '.join(rig.REAL_GATEWAY)}. Its MCP servers are replaced.",
)
def main(rounds: int, only: tuple[str, ...], deerflow_home: Path | None) -> None:
    """Print the medians of the rounds."""
    possible = [name for name in FEATURES if deerflow_home or name != "sources"]
    if set(only).difference(possible):
        raise click.UsageError("The stand-in's files have no links, so sources needs --deerflow-home")
    uvloop.run(measure(list(only or possible), rounds, deerflow_home))


main()
