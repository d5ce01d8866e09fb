"""`ask` through a real host."""

import asyncio
import os

import pytest

from tests.client.running import on_terminal, piped
from tests.harness.callers import unwrapped
from tests.harness.gateways import REAL_URLS

REPORT = b"# Report\n" + b"0123456789abcde\n" * 64
# A caller cannot see DeerFlow's version, so one stand-in is enough.
on_gateways = pytest.mark.parametrize("gateway", ["2.1-login", *REAL_URLS], indirect=True, scope="session")


@pytest.fixture
def ask(served):
    return ["ask", "--nats-url", served.nats_url, "--owner", served.name]


@on_gateways
async def test_a_pipe_gets_the_exact_answer_and_stderr_says_how_to_go_on(ask):
    first = await piped(*ask, "-", stdin=b"@odd")
    assert (first.code, first.out.decode()) == (0, "a \n\n  b\u2028c\u2029\x85d\r\n数据🦌\tend")
    assert "tokens" in first.err
    second = await piped(*ask, "--continue", first.after("--continue"), "@history")
    assert unwrapped(second.out.decode()).endswith("@odd | @history")


@on_gateways
async def test_a_recorded_run_saves_its_file_beside_an_older_one_and_replays(ask, tmp_path):
    (tmp_path / "report.md").write_text("mine")
    ran = await piped(*ask, "@artifact 1", "--json", "--record", "run.jsonl", cwd=tmp_path)
    assert ran.code == 0
    assert [use["name"] for use in ran.of("tool_use")] == ["write_file", "present_files"]
    assert [file["path"] for file in ran.of("file")] == ["report (2).md"]
    kept = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert kept == {"report.md": b"mine", "report (2).md": REPORT, "run.jsonl": ran.out}
    assert (await piped("replay", tmp_path / "run.jsonl")).out == b"Report ready."


@on_gateways
async def test_an_open_question_exits_3_and_is_answered_once_by_its_handle(ask):
    asked = await piped(*ask, "@options")
    assert (asked.code, asked.out) == (3, b"")
    assert "Which database?" in asked.err and "2. SQLite" in asked.err
    answered = await piped(*ask, "--result", asked.after("--result"), "2")
    assert (answered.code, unwrapped(answered.out.decode())) == (0, "echo: SQLite")
    again = await piped(*ask, "--result", asked.after("--result"), "1")
    assert (again.code, again.out) == (1, b"")
    assert "no open question" in again.err


@on_gateways
async def test_a_form_is_filled_field_by_field_and_a_bad_value_is_asked_again(ask):
    async with on_terminal(*ask, "@form") as terminal:
        await terminal.answer("City:", "")
        await terminal.answer("required", "Oslo")
        await terminal.answer("Days", "many")
        await terminal.answer("This takes a number", "3")
        await terminal.answer("2. business", "2")
        assert await terminal.ended() == 0
    assert "city: Oslo\ndays: 3\ncabin: business" in terminal.screen


@on_gateways
async def test_ctrl_c_stops_the_run_in_deerflow(ask, caller):
    async with on_terminal(*ask, "@tokens 600 0.1", "--json") as terminal:
        await terminal.shows("w1 ")
        terminal.type("\x03")
        assert await terminal.ended() == 130
    assert "The run is stopped." in terminal.screen
    handle = terminal.text.split('"handle":"')[1].split('"')[0]
    assert "cancelled" in (await caller.ask(f"/result {handle}")).error


@on_gateways
async def test_a_detached_run_reads_its_upload_while_a_pro_run_shows_its_plan(ask, tmp_path):
    (tmp_path / "notes.txt").write_text("the secret is 42")
    detached = await piped(*ask, "--detach", "--file", tmp_path / "notes.txt", "@read notes.txt")
    assert detached.code == 0 and detached.out.endswith(b"\n")
    async with on_terminal(*ask, "--mode", "pro", "@todos") as terminal:
        result = await piped(*ask, "--result", detached.out.decode().strip())
        assert await terminal.ended() == 0
    assert b"the secret is 42" in result.out
    assert terminal.screen.startswith("Plan  2 of 2 done\n  ✓ Search\n  ✓ Write\n\nPlan done.\n\nDone in")


@on_gateways
async def test_a_failed_run_exits_1_and_a_bad_command_2_each_with_one_line(ask):
    failed, refused = await asyncio.gather(piped(*ask, "@fail 401"), piped(*ask, "/stop"))
    assert (failed.code, failed.out, failed.err.count("\n")) == (1, b"", 1)
    assert (refused.code, refused.out, refused.err) == (2, b"", "error: Usage: /stop HANDLE\n")


async def test_files_above_the_message_limit_travel_whole_both_ways(standin, run_command, shared_nats, tmp_path):
    flags = ["--nats-url", shared_nats.url, "--owner", "large-files"]
    await run_command("start", *flags, "--deerflow-url", standin.url, "--object-store", "ask-uploads")
    data = os.urandom(3 << 20)
    (tmp_path / "big.bin").write_bytes(data)
    ran = await piped("ask", *flags, "--file", "big.bin", "--out-dir", "new/dir", "@artifact 3000", cwd=tmp_path)
    assert (ran.code, ran.out) == (0, b"Report ready.")
    [thread] = standin.threads.values()
    assert thread.uploads["big.bin"] == data
    [saved] = (tmp_path / "new/dir").iterdir()
    assert (saved.name, saved.read_bytes()) == ("report.md", REPORT + REPORT[9:] * 2999)


async def test_the_answer_arrives_although_its_host_is_killed(standin, start_host, nats_server):
    host = await start_host(standin)
    async with on_terminal("ask", "--nats-url", nats_server.url, "@tokens 20 0.1") as terminal:
        await terminal.shows("w1")
        host.kill()
        await start_host(standin)
        assert await terminal.ended() == 0
    assert " ".join(f"w{n}" for n in range(20)) in terminal.screen
    assert len(standin.runs) == 1


async def test_a_nats_that_stays_away_ends_the_wait_and_says_how_to_come_back(standin, start_host, nats_server):
    await start_host(standin)
    env = os.environ | {"COSMO_DEERFLOW_CALLER_GRACE_S": "0.1"}
    async with on_terminal("ask", "--nats-url", nats_server.url, "@tokens 600 0.1", env=env) as terminal:
        await terminal.shows("w1")
        nats_server.child.kill()
        assert await terminal.ended() == 1
    assert "did not come back" in terminal.screen and "--result h1_" in terminal.screen
