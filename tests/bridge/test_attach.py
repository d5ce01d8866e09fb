"""Stock Synadia agents, hosted as Neurons."""

import asyncio

import nats
import pytest
from cosmonapse import Axon, Dendrite, MemorySynapse, SignalType
from synadia_ai.agent_service import AgentService, RequestRejectedError
from synadia_ai.agents import Envelope, ResponseChunk, StatusChunk

from cosmo_deerflow import SynadiaAxon, SynadiaNeuron
from tests.harness.callers import attached, calling, code_of, dispatch, inline, orchestrating, output_of, until
from tests.harness.processes import cli

TEXT = ["a", " ", "\u2028数据🦌", "\r\n"]
FILE = ("out.bin", b"\x00\xff\r\n")


async def native(envelope, stream):
    match envelope.prompt.split():
        case ["fail", code]:
            raise RequestRejectedError(int(code), "it says no")
        case ["sleep", seconds]:
            native.sleeping = True
            await asyncio.sleep(float(seconds))
        case ["ask"]:
            await stream.send("Before. ")
            for question in (" Which?\n", "Sure?"):
                envelope = await stream.ask(question, timeout=30, attachments=attached(FILE))
                await stream.send(envelope.prompt)
    await stream.send(StatusChunk(status="thinking hard"))
    for text in TEXT:
        await stream.send(text)
    await stream.send(ResponseChunk(text="", attachments=[*attached(FILE), *(envelope.attachments or [])]))


@pytest.fixture
async def agents(nats_server):
    """Two stock hosts, `bot.me.one` and `bot.me.two`, with no keepalives. Yields their connection."""
    nc, native.sleeping = await nats.connect(nats_server.url), False
    options = {"agent": "bot", "owner": "me", "nc": nc, "max_concurrent_prompts": 9, "keepalive_interval_s": None}
    services = [AgentService(session_name=name, **options) for name in ("one", "two")]
    for service in services:
        service.on_prompt(native)
        await service.start()
    yield nc
    if not nc.is_closed:
        for service in services:
            await service.stop()
        await nc.close()


@pytest.fixture
async def attached_bot(agents, run_command, nats_server):
    await run_command("attach", "bot.me.one", "--neuron-id", "bot", "--nats-url", nats_server.url)
    async with orchestrating(nats_server.url) as orchestrator:
        yield orchestrator


async def test_text_and_files_pass_both_ways(attached_bot):
    output = output_of(await dispatch(attached_bot, "bot", prompt="hi", attachments=[inline("in.txt", b"x")]))
    assert output["response"] == "".join(TEXT)
    assert output["meta"]["artifacts"] == [inline(*FILE) | {"size": 4}, inline("in.txt", b"x") | {"size": 1}]


async def test_queries_are_clarifications_and_a_terminal_caller_gets_its_final(attached_bot):
    async with await attached_bot.dispatch(neuron="bot", input={"prompt": "ask"}, scope="terminal") as path:
        first = await path.wait(30)
        assert first.payload["question"] == " Which?\n" and first.payload["context"]["response"] == "Before. "
        await attached_bot.respond_to_clarification(first, answer="{this}")
        await attached_bot.answer_clarification(await path.wait(30), answer="yes")
        final = await path.wait(30)
    assert (final.type, output_of(final)["response"]) == (SignalType.FINAL, "Before. {this}yes" + "".join(TEXT))
    async with await attached_bot.observe_pathway(first.trace_id) as path:
        await attached_bot.respond_to_clarification(first, answer="again")
        assert code_of(await path.wait(30)) == "NOT_FOUND"


async def test_errors_keep_their_codes(attached_bot):
    for code, recoverable in [(400, False), (429, True), (500, False)]:
        error = (await dispatch(attached_bot, "bot", prompt=f"fail {code}")).payload
        assert error == {"code": f"SYNADIA_{code}", "message": "it says no", "recoverable": recoverable}


async def test_a_silent_agent_is_awaited_and_a_vanished_one_is_a_recoverable_error(attached_bot, agents):
    assert output_of(await dispatch(attached_bot, "bot", prompt="sleep 7"))["response"]
    native.sleeping = False
    waiting = asyncio.create_task(dispatch(attached_bot, "bot", prompt="sleep 60"))
    await until(lambda: native.sleeping)
    await agents.close()
    for error in (await waiting, await dispatch(attached_bot, "bot", prompt="hi")):
        assert (code_of(error), error.payload["recoverable"]) == ("UNREACHABLE", True)


async def test_exposing_an_attached_agent_keeps_everything_exact(attached_bot, run_command, nats_server):
    await run_command("expose", "bot", "--agent", "again", "--owner", "me", "--nats-url", nats_server.url)
    replies = ["2", Envelope(prompt="yes", attachments=attached(("in.txt", b"x")))]
    async with calling(nats_server.url, "again") as bridged:
        heard = await bridged.ask("ask", replies=replies)
        assert (heard.answer, heard.files) == ("Before. 2yes" + "".join(TEXT), dict([FILE, ("in.txt", b"x")]))
        assert [(q.prompt, q.attachments) for q in heard.questions] == [
            (q, attached(FILE)) for q in (" Which?\n", "Sure?")
        ]
        assert "thinking hard" in heard.statuses
        refused = await bridged.ask("fail 403")
        assert (refused.code, refused.error) == (403, "it says no")


async def test_a_loop_is_refused(run_command, nats_server):
    where = ["--nats-url", nats_server.url]
    await asyncio.gather(*(run_command("expose", name, "--owner", "me", *where) for name in "ab"))
    itself = await asyncio.to_thread(cli, "attach", "a.me.default", "--neuron-id", "a", *where)
    assert itself.returncode == 2 and "loop" in itself.stderr
    await asyncio.gather(
        *(run_command("attach", f"{far}.me.default", "--neuron-id", near, *where) for far, near in ("ab", "ba"))
    )
    async with calling(nats_server.url, "a") as caller:
        heard = await caller.ask("hi")
    assert heard.code == 400 and "loop" in heard.error


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("bot.me", "ambiguous. It matches: bot.me.one, bot.me.two"),
        ("bat.me.one", "Found: bot.me.one, bot.me.two"),
        ("bot me>", "write AGENT.OWNER.NAME"),
    ],
)
async def test_a_bad_address_lists_what_was_found(agents, nats_server, address, message):
    result = await asyncio.to_thread(cli, "attach", address, "--neuron-id", "bot", "--nats-url", nats_server.url)
    assert result.returncode and message in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("stock", [True, False])
async def test_the_library_classes_work_on_a_stock_dendrite(agents, nats_server, stock):
    axon = (
        Axon(neuron_id="bot", neuron_fn=SynadiaNeuron("bot.me.one", nats_url=nats_server.url))
        if stock
        else SynadiaAxon("bot.me.one", neuron_id="bot", nc=agents)
    )
    dendrite = Dendrite(synapse=MemorySynapse())
    dendrite.attach_axon(axon)
    async with dendrite, await dendrite.dispatch(neuron="bot", input={"prompt": "ask"}) as path:
        for answer in ("this", "yes"):
            await dendrite.respond_to_clarification(await path.wait(30), answer=answer)
        assert output_of(await path.wait(30))["response"].startswith("Before. thisyes")
