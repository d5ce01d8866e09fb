"""`ask` against agents that lose text, change files, dawdle, or are not DeerFlow."""

import asyncio
import json
import os

import nats
import nkeys
import pytest
from synadia_ai.agent_service import RequestRejectedError
from synadia_ai.agents import StatusChunk

from tests.client.running import CONTROLS, HOSTILE, on_terminal, piped
from tests.client.scripted import attachment, run, scripted, send, status, summary
from tests.harness.callers import until
from tests.harness.processes import NatsServer


@pytest.fixture
def url(shared_nats):
    return shared_nats.url


async def test_a_hash_mismatch_fetches_the_result_again_and_saves_each_file_once(url, tmp_path):
    async def script(input, stream):
        text = "one two" if input.get("handle") == "h1" else "one"
        end = summary("one two", {"filename": "../../a.txt", "size": 1}, attached=[0])
        await send(stream, run(), text, attachment("../../a.txt", b"x"), end)

    async with scripted(url, script) as agent:
        ran = await piped("ask", *agent.flags, "hi", cwd=tmp_path, env=os.environ | {"COSMO_DEERFLOW_MODE": "pro"})
    assert (ran.code, ran.out, agent.actions) == (0, b"one two", ["run", "result"])
    assert agent.inputs[0] == {"prompt": "hi", "stream": True} and ", 5 tokens" in ran.err
    assert os.listdir(tmp_path) == ["a.txt"]


@pytest.mark.parametrize(("key", "sent"), [(None, 1), ("k", 2)])
async def test_a_prompt_whose_handle_was_lost_is_sent_again_only_with_a_key(url, key, sent):
    async def script(input, stream):
        await send(stream, *(["one", summary("one")] if len(agent.inputs) > 1 else []))

    async with scripted(url, script) as agent:
        ran = await piped("ask", *agent.flags, "hi", *(["--key", key] if key else []))
    assert (ran.code, ran.out) == ((0, b"one") if key else (1, b""))
    assert agent.inputs == agent.inputs[:1] * sent


async def test_a_handle_in_an_error_s_prose_is_only_prose(url):
    async def script(input, stream):
        raise RequestRejectedError(500, "The model said: /result h1")

    async with scripted(url, script) as agent:
        ran = await piped("ask", *agent.flags, "hi")
    assert (ran.code, agent.actions) == (1, ["run"]) and "--result" not in ran.err


async def test_a_file_that_keeps_changing_fails_and_leaves_nothing(url, tmp_path):
    async def script(input, stream):
        file = {"filename": "a", "size": 2}
        if input.get("action") == "file":
            piece = file | {"offset": input["offset"], "etag": f"v{input['offset']}"}
            await send(stream, attachment("a", b"x"), summary("", piece, attached=[0]))
        else:
            await send(stream, run(), "Done.", summary("Done.", file))

    async with scripted(url, script) as agent:
        ran = await piped("ask", *agent.flags, "hi", cwd=tmp_path)
    assert (ran.code, ran.out, os.listdir(tmp_path)) == (1, b"", [])
    assert "changed while" in ran.err and ran.after("--result") == "h1"


async def test_ctrl_c_before_the_handle_is_known_stops_a_run_that_crosses_it_and_admits_a_failed_stop(url):
    may_start, is_over = asyncio.Event(), asyncio.Event()

    async def script(input, stream):
        if input.get("action") == "stop":
            is_over.set()
            raise RequestRejectedError(500, "DeerFlow refused to cancel")
        await stream.send(StatusChunk(status="queued"))
        await may_start.wait()
        await stream.send(run("h2"))
        await is_over.wait()

    async with scripted(url, script) as agent, on_terminal("ask", *agent.flags, "hi") as terminal:
        await terminal.shows("Queued")
        terminal.type("\x03")
        await terminal.shows("Stopping the run")
        may_start.set()
        assert await terminal.ended() == 130
    assert agent.inputs[1:] == [{"action": "stop", "handle": "h2"}]
    assert "was not stopped, and may go on: DeerFlow refused to cancel" in terminal.screen


async def test_a_second_ctrl_c_leaves_without_claiming_a_stop(url):
    is_over = asyncio.Event()

    async with scripted(url, lambda *_: is_over.wait()) as agent, on_terminal("ask", *agent.flags, "hi") as terminal:
        await until(lambda: agent.inputs)
        terminal.type("\x03")
        await terminal.shows("Ctrl-C again")
        terminal.type("\x03")
        assert await terminal.ended() == 130
        is_over.set()
    assert "none was stopped" in terminal.screen


async def test_another_agent_s_text_reaches_a_pipe_whole_and_its_question_the_terminal(url, tmp_path):
    async def script(input, stream):
        await send(stream, f"Look.{HOSTILE}", status("tool_use", id="1", name="grep", input={}), "\n\nFound ")
        await send(stream, StatusChunk(status="plan: think hard"), (await stream.ask("Go on?", timeout=30)).prompt)

    with (tmp_path / "out").open("wb") as out:
        async with (
            scripted(url, script, is_deerflow=False, agent="cc") as agent,
            on_terminal("ask", *agent.flags, "hi", stdout=out) as terminal,
        ):
            await terminal.answer("> ", "{yes")
            assert await terminal.ended() == 0
    assert (tmp_path / "out").read_bytes() == f"Look.{HOSTILE}\n\nFound {{yes".encode()
    assert "plan: think hard" in terminal.screen and "Look" not in terminal.text


async def test_nothing_that_an_agent_sends_drives_the_terminal(url, tmp_path):
    field = {"name": HOSTILE, "label": HOSTILE, "type": "select", "options": [HOSTILE]}

    async def script(input, stream):
        await send(
            stream,
            run(HOSTILE),
            f"{HOSTILE} [a](http://example.com/\x1b) <http://example.com/%1B%5B2J%C2%9B> &#12;&#x202e; \x1b",
            f"[2J ![{HOSTILE}](x)\n\n```{HOSTILE}\n{HOSTILE}\n```\n",
            status("plan", steps=[{"content": HOSTILE, "status": HOSTILE}]),
            status("tool_use", id="1", name=HOSTILE, input={"query": HOSTILE}),
            status("tool_result", tool_use_id="1", is_error=True),
            status("subagent", id="2", state=HOSTILE, description=HOSTILE),
            StatusChunk(status=HOSTILE),
            attachment(HOSTILE, b"x"),
            status("question", question=HOSTILE, context=HOSTILE, options=[HOSTILE], fields=[field]),
        )
        await stream.ask(HOSTILE, timeout=30)
        raise RequestRejectedError(500, HOSTILE)

    async with (
        scripted(url, script, is_deerflow=False) as agent,
        on_terminal("ask", *agent.flags, "hi", cwd=tmp_path) as terminal,
    ):
        as_json = asyncio.create_task(piped("ask", *agent.flags, "hi", "--json", cwd=tmp_path))
        await terminal.answer("optional", "1")
        assert await terminal.ended() == 1
        ran = await as_json
    assert terminal.screen.count("END") >= 12
    assert not CONTROLS.findall(terminal.text + ran.err + ran.out.decode())


async def test_a_file_that_cannot_travel_is_refused_with_the_limit_and_the_way_round(url, tmp_path):
    (tmp_path / "big").write_bytes(bytes(800_000))
    async with scripted(url, None) as agent:
        ran = await piped("ask", *agent.flags, "hi", "--file", "big", "--record", "run.jsonl", cwd=tmp_path)
    assert (ran.code, agent.inputs, ran.err.count("\n"), os.listdir(tmp_path)) == (2, [], 1, ["big"])
    assert "max_payload 1MB" in ran.err and "object_store" in ran.err


async def test_two_owners_are_listed_and_an_agent_that_wants_signatures_says_so(url):
    async with (
        scripted(url, None, agent="twin") as one,
        scripted(url, None, agent="twin", min_sender_trust="signed") as two,
    ):
        either, signed = await asyncio.gather(piped("ask", *one.flags[:4], "hi"), piped("ask", *two.flags, "hi"))
    assert either.code == 2 and one.flags[-1] in either.err and two.flags[-1] in either.err
    assert signed.code == 1 and "--nats-creds" in signed.err


async def test_an_agent_that_wants_signatures_gets_the_key_of_the_selected_context(tmp_path):
    seed = nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER)
    user = nkeys.from_seed(bytearray(seed)).public_key.decode()

    async def script(input, stream):
        await stream.send(stream.sender.id.user)

    async def user_info(request):  # newer servers answer this themselves
        await request.respond(json.dumps({"data": {"user": user, "account": "$G"}}).encode())

    with NatsServer(config=f"authorization {{ users = [{{nkey: {user}}}, {{user: agent, password: pw}}] }}") as server:
        (tmp_path / "seed").write_bytes(seed)
        (tmp_path / "context").mkdir()
        (tmp_path / "context/mine.json").write_text(json.dumps({"url": server.url, "nkey": str(tmp_path / "seed")}))
        (tmp_path / "context.txt").write_text("mine")
        url = server.url.replace("//", "//agent:pw@")
        async with (
            await nats.connect(url) as nc,
            scripted(url, script, is_deerflow=False, min_sender_trust="signed") as agent,
        ):
            await nc.subscribe("$SYS.REQ.USER.INFO", cb=user_info)
            ran = await piped("ask", *agent.flags[2:], "hi", env=os.environ | {"NATS_CONFIG_HOME": str(tmp_path)})
    assert (ran.code, ran.out.decode()) == (0, user), ran.err
