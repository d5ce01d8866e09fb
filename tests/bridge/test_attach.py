"""Stock Synadia agents, hosted as Neurons."""

import asyncio

import nats
import pytest
from cosmonapse import Axon, ChatReceptor, SignalType
from cosmonapse.glia import Glia, Verdict
from synadia_ai.agent_service import AgentService, RequestRejectedError
from synadia_ai.agents import Envelope, ResponseChunk, StatusChunk

from cosmo_deerflow import BridgeError, SynadiaAxon, SynadiaNeuron
from cosmo_deerflow.synadia import remote
from tests.harness.callers import attached, code_of, dispatch, inline, orchestrating, output_of, until
from tests.harness.processes import cli

TEXT = ["a", " ", "\u2028数据🦌", "\r\n"]
FILE = ("out.bin", b"\x00\xff\r\n")
QUOTED_CALL = '<tool_call>{"name": "ls", "arguments": {"path": "."}}</tool_call>'


async def native(envelope, stream):
    native.prompts.append(envelope)
    match envelope.prompt.split():
        case ["fail", code, *more]:
            if more:
                await stream.send(StatusChunk(status='error:{"code":"UPSTREAM","recoverable":true}'))
            raise RequestRejectedError(int(code), "it says no")
        case ["sleep"]:
            await native.wake.wait()
        case ["ask"]:
            await stream.send("Before. ")
            for question in (" Which?\n", "Sure?"):
                envelope = await stream.ask(question, timeout=30, attachments=attached(FILE))
                await stream.send(envelope.prompt)
        case ["retry"]:
            for chunk in "dra", "ft", StatusChunk(status="retry"), "final":
                await stream.send(chunk)
            return
        case ["tool"]:
            await stream.send(StatusChunk(status='tool_use:{"id":"1","name":"bash","input":{}}'))
        case ["quote"]:
            return await stream.send(QUOTED_CALL)
        case ["who"]:
            return await stream.send(stream.sender.id.user if stream.sender else "nobody")
    await stream.send(StatusChunk(status="thinking hard"))
    for text in TEXT:
        await stream.send(text)
    await stream.send(ResponseChunk(text="", attachments=[*attached(FILE), *(envelope.attachments or [])]))


@pytest.fixture
def serve_bots(owner, stack):
    """Starts two stock hosts, `bot.OWNER.one` and `bot.OWNER.two`, with no keepalives. Returns their connection."""

    async def serve(url):
        nc, native.prompts, native.wake = await nats.connect(url), [], asyncio.Event()
        options = {"agent": "bot", "owner": owner, "nc": nc, "max_concurrent_prompts": 99, "keepalive_interval_s": None}
        services = [AgentService(session_name=name, **options) for name in ("one", "two")]
        for service in services:
            service.on_prompt(native)
            await service.start()

        async def stop():
            if not nc.is_closed:
                for service in services:
                    await service.stop()
                await nc.close()

        stack.push_async_callback(stop)
        return nc

    return serve


@pytest.fixture
async def agents(serve_bots, shared_nats):
    return await serve_bots(shared_nats.url)


@pytest.fixture
def bot_axon(agents, nc, owner):
    return lambda **keywords: SynadiaAxon(f"bot.{owner}.one", neuron_id="bot", nc=nc, drain_s=0, **keywords)


@pytest.fixture
async def bot(bot_axon, hosted):
    return await hosted(bot_axon())


async def test_text_and_files_pass_both_ways(bot):
    output = output_of(await dispatch(bot, "bot", prompt="hi", attachments=[inline("in.txt", b"x")]))
    assert output["response"] == "".join(TEXT)
    assert output["meta"]["artifacts"] == [inline(*FILE) | {"size": 4}, inline("in.txt", b"x") | {"size": 1}]


async def test_queries_are_clarifications_and_a_terminal_caller_gets_its_final(bot):
    async with await bot.dispatch(neuron="bot", input={"prompt": "ask"}, scope="terminal") as path:
        first = await path.wait(30)
        assert first.payload["question"] == " Which?\n" and first.payload["context"]["response"] == "Before. "
        await bot.respond_to_clarification(first, answer="{this}")
        await bot.answer_clarification(await path.wait(30), answer="yes")
        final = await path.wait(30)
    assert (final.type, output_of(final)["response"]) == (SignalType.FINAL, "Before. {this}yes" + "".join(TEXT))
    async with await bot.observe_pathway(first.trace_id) as path:
        await bot.respond_to_clarification(first, answer="again")
        assert code_of(await path.wait(30)) == "NOT_FOUND"


async def test_errors_keep_their_codes_and_are_recoverable_if_the_agent_says_so(bot):
    for code, recoverable in [("400", False), ("429", True), ("500", False), ("500 passing", True)]:
        error = (await dispatch(bot, "bot", prompt=f"fail {code}")).payload
        assert error == {"code": f"SYNADIA_{code[:3]}", "message": "it says no", "recoverable": recoverable}


async def test_text_that_the_agent_abandons_is_left_out(bot):
    async with await bot.dispatch(neuron="bot", input={"prompt": "retry", "stream": True}) as path:
        signals = [await path.wait_for(SignalType.CONTEXT_SYNC, 30) for _ in range(4)]
        assert [signal.payload["snapshot"]["kind"] for signal in signals] == ["text", "text", "retry", "text"]
        assert output_of(await path.wait(30))["response"] == "final"


async def test_a_silent_agent_is_awaited_and_a_vanished_one_is_a_recoverable_error(bot, agents, monkeypatch):
    for name in "TICK_S", "QUIET_S", "DISCOVERY_S":
        monkeypatch.setattr(remote, name, 0.5 if name == "DISCOVERY_S" else 0.02)
    asyncio.get_running_loop().call_later(0.3, native.wake.set)
    assert output_of(await dispatch(bot, "bot", prompt="sleep"))["response"]
    native.wake.clear()
    waiting = asyncio.create_task(dispatch(bot, "bot", prompt="sleep"))
    await until(lambda: len(native.prompts) == 2)
    await agents.close()
    for error in (await waiting, await dispatch(bot, "bot", prompt="hi")):
        assert (code_of(error), error.payload["recoverable"]) == ("UNREACHABLE", True)


async def test_unanswered_questions_hold_no_slot_and_the_oldest_gives_way(bot_axon, hosted, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.synapse.open_questions.MAX_OPEN_QUESTIONS", 3)
    bot = await hosted(bot_axon(max_runs=1, max_queue=0))
    asked = [await dispatch(bot, "bot", prompt="ask") for _ in range(4)]
    assert output_of(await dispatch(bot, "bot", prompt="retry"))["response"] == "final"
    for question, outcome in (asked[0], SignalType.ERROR), (asked[1], SignalType.CLARIFICATION):
        async with await bot.observe_pathway(question.trace_id) as path:
            await bot.respond_to_clarification(question, answer="this")
            assert (await path.wait(30)).type is outcome


async def test_exposing_an_attached_agent_keeps_everything_exact(bot_axon, expose):
    bridged = await expose(bot_axon())
    heard = await bridged.ask("ask", replies=["2", Envelope(prompt="yes", attachments=attached(("in.txt", b"x")))])
    assert (heard.answer, heard.files) == ("Before. 2yes" + "".join(TEXT), dict([FILE, ("in.txt", b"x")]))
    assert [(q.prompt, q.attachments) for q in heard.questions] == [(q, attached(FILE)) for q in (" Which?\n", "Sure?")]
    assert "thinking hard" in heard.statuses
    refused = await bridged.ask("fail 403")
    assert (refused.code, refused.error) == (403, "it says no")


async def test_attaching_an_exposed_neuron_keeps_its_output_its_permissions_and_its_stop(expose, hosted, nc, owner):
    stopped = asyncio.Event()

    async def pricing(input, context):
        if input.get("prompt") == "slow":
            try:
                await asyncio.Future()
            finally:
                stopped.set()
        if input.get("prompt") == "delete":
            return {"__permission__": True, "action": "delete it"}
        return {"response": "Priced.", "price": 42}

    caller = await expose(pricing)
    front = await hosted(SynadiaAxon(f"it.{owner}.default", neuron_id="far", nc=nc, drain_s=0))
    output = output_of(await dispatch(front, "far", prompt="hi"))
    assert (output["response"], output["price"]) == ("Priced.", 42)
    task = await front.dispatch_task(neuron="far", input={"prompt": "slow"})
    await until(lambda: caller.adapter._prompts.slots.taken)
    await front.stop_trace(task.trace_id)
    await asyncio.wait_for(stopped.wait(), 30)
    assert (await dispatch(front, "far", prompt="delete")).payload["context"]["permission"]["action"] == "delete it"


async def test_a_prompt_that_comes_round_to_a_bridge_again_is_refused(expose, nc, owner):
    callers = [
        await expose(SynadiaAxon(f"{far}.{owner}.default", neuron_id=near, nc=nc), agent=near)
        for far, near in ("ab", "ba")
    ]
    heard = await callers[0].ask("hi")
    assert heard.code == 400 and "loop" in heard.error


@pytest.mark.slow
async def test_attach_refuses_the_neuron_itself_exposed(expose, shared_nats, owner):
    await expose(lambda *_: None)
    where = ["--nats-url", shared_nats.url, "--namespace", "default"]
    itself = await asyncio.to_thread(cli, "attach", f"it.{owner}.default", "--neuron-id", "it", *where)
    assert itself.returncode == 2 and "loop" in itself.stderr and len(itself.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("bot.{}", "ambiguous. It matches: bot.{0}.one, bot.{0}.two"),
        ("bat.{}.one", "bot.{0}.one, bot.{0}.two"),
        ("bot me>", "write AGENT.OWNER.NAME"),
    ],
)
async def test_a_bad_address_lists_what_was_found(agents, nc, owner, monkeypatch, address, message):
    monkeypatch.setattr(remote, "DISCOVERY_S", 0.5)
    with pytest.raises(BridgeError, match=message.format(owner)):
        await SynadiaNeuron(address.format(owner), nc=nc).find()


async def test_the_command_takes_capabilities_and_signs_when_told_to(signing_nats, serve_bots, run_command, owner):
    await serve_bots(signing_nats.url)
    alice, address = signing_nats.users["alice"], f"bot.{owner}.one"
    flags = ["--nats-context", alice.context, "--namespace", owner, "--capabilities", "review, edit", "--sign"]
    await run_command("attach", address, "--neuron-id", "bot", *flags)
    async with orchestrating(signing_nats.url, owner) as orchestrator:
        reply = await orchestrator.dispatch_and_wait(capabilities=["edit"], input={"prompt": "who"}, timeout_s=30)
    assert output_of(reply)["response"] == alice.key
    async with SynadiaNeuron(address, nats_context=alice.context) as unsigned:
        assert (await unsigned({"prompt": "who"}))["response"] == "nobody"


def test_signing_needs_a_key_and_a_misspelt_keyword_gets_the_nearest():
    with pytest.raises(BridgeError, match="Signing needs an NKey"):
        SynadiaNeuron("bot", sign=True, nats_url="nats://127.0.0.1:1")
    with pytest.raises(BridgeError, match="did you mean capabilities"):
        SynadiaAxon("bot", neuron_id="bot", capabilites=["x"])


async def test_the_neuron_works_on_a_stock_axon(agents, shared_nats, hosted, owner):
    front = await hosted(Axon(neuron_id="bot", neuron_fn=SynadiaNeuron(f"bot.{owner}.one", nats_url=shared_nats.url)))
    async with await front.dispatch(neuron="bot", input={"prompt": "ask"}) as path:
        for answer in ("this", "yes"):
            await front.respond_to_clarification(await path.wait(30), answer=answer)
        assert output_of(await path.wait(30))["response"].startswith("Before. thisyes")


@pytest.mark.parametrize(("name", "body"), [("TeamNeuron", {}), ("AnthropicTeam", {}), ("Team", {"model": "qwen3"})])
async def test_a_quoted_tool_call_stays_the_answer_under_any_class_name(agents, nc, hosted, owner, name, body):
    neuron = type(name, (SynadiaNeuron,), body)(f"bot.{owner}.one", nc=nc)
    front = await hosted(Axon(neuron_id="bot", neuron_fn=neuron))
    assert output_of(await dispatch(front, "bot", prompt="quote"))["response"] == QUOTED_CALL


@pytest.mark.parametrize(("stock", "history_turns"), [(False, 8), (False, 0), (False, 1), (True, 8)])
async def test_in_a_chat_a_question_is_text_and_the_next_turn_answers_it(
    bot_axon, nc, owner, hosted, stock, history_turns
):
    axon = Axon(neuron_id="bot", neuron_fn=SynadiaNeuron(f"bot.{owner}.one", nc=nc)) if stock else bot_axon()
    chat = ChatReceptor(dendrite=await hosted(axon), neuron="bot", history_turns=history_turns)
    assert (await chat.turn("ask", session="ada")).startswith("Before.\n\n Which?\n")
    assert await chat.turn("retry", session="bob") == "final"
    assert (await chat.turn("this", session="ada")).startswith("this\n\nSure?")
    last = await chat.turn("yes", session="ada")
    assert last == "yes" + "".join(TEXT) + "\n\nFiles that come with this answer: out.bin"
    assert [envelope.prompt for envelope in native.prompts] == ["ask", "retry"]


async def test_what_a_context_fetcher_gives_reaches_the_agent(bot_axon, hosted):
    async def fetch(reference):
        return [{"customer": reference}]

    front = await hosted(bot_axon(context_fetcher=fetch))
    await front.dispatch_and_wait(neuron="bot", input={"prompt": "hi"}, context_ref="acme", timeout_s=30)
    assert native.prompts[0].prompt == 'hi\n\nContext for this request:\n\n{"customer":"acme"}'


async def test_a_card_sends_an_answer_back_with_its_reason_and_stops_at_a_denied_tool(bot_axon, hosted):
    card = Glia(mode="enforce")

    @card.on_signal(direction="outbound", types=["AGENT_OUTPUT", "ERROR", "TOOL_CALL"], retry="reask")
    def judge(signal):
        if signal.payload.get("output", {}).get("response") == "final" or "tool" in signal.payload:
            return Verdict.deny("too terse")
        return Verdict.deny("no") if signal.payload.get("code") == "SYNADIA_500" else None

    front = await hosted(bot_axon(glia=card))
    assert output_of(await dispatch(front, "bot", prompt="retry"))["response"] == "".join(TEXT)
    assert "final" in native.prompts[1].prompt and "not accepted: too terse" in native.prompts[1].prompt
    assert output_of(await dispatch(front, "bot", prompt="fail 500"))["refused_by"] == "policy"
    assert code_of(await dispatch(front, "bot", prompt="tool")) == "FORBIDDEN" and len(native.prompts) == 4
