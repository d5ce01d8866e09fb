"""`ask` through a real host."""

import asyncio
import json
import os
import secrets
import stat

import pytest

from cosmo_deerflow import InputRequired
from tests.client.conftest import asks, flags_of, on_gateways, play
from tests.client.running import on_terminal, piped
from tests.harness.callers import unwrapped, words

REPORT = b"# Report\n" + b"0123456789abcde\n" * 64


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
    again = await piped(*ask, "--result", ran.records[-1]["handle"], "--json", cwd=tmp_path)
    assert [file["path"] for file in again.of("file")] == ["report (2).md"]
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
async def test_ctrl_c_stops_the_run_in_deerflow(ask):
    async with on_terminal(*ask, "@tokens 600 0.1", "--json") as terminal:
        await terminal.shows("w1 ")
        terminal.type("\x03")
        assert await terminal.ended() == 130
    assert "The run is stopped." in terminal.screen
    handle = terminal.text.split('"handle":"')[1].split('"')[0]
    assert "cancelled" in (await piped(*ask, "--result", handle)).err


@on_gateways
async def test_a_detached_run_reads_its_upload_while_a_pro_run_shows_its_plan(ask, tmp_path):
    (tmp_path / "notes.txt").write_text("the secret is 42")
    detached = await piped(*ask, "--detach", "--file", tmp_path / "notes.txt", "@read notes.txt")
    assert detached.code == 0 and detached.out.endswith(b"\n")
    async with on_terminal(*ask, "--mode", "pro", "@todos") as terminal:
        result = await piped(*ask, "--result", detached.out.decode().strip())
        assert await terminal.ended() == 0
    assert b"the secret is 42" in result.out
    assert terminal.screen.startswith("Handle: h1_")
    assert "\n\nPlan  2 of 2 done\n  ✓ Search\n  ✓ Write\n\nPlan done.\n\nDone in" in terminal.screen


@on_gateways
async def test_a_failed_run_exits_1_and_a_bad_command_2_each_with_one_line(ask):
    failed, refused = await asyncio.gather(piped(*ask, "@fail 401"), piped(*ask, "/stop"))
    assert (failed.code, failed.out) == (1, b"")
    assert [line.split()[0] for line in failed.err.splitlines()] == ["Handle:", "error:"]
    assert (refused.code, refused.out, refused.err) == (2, b"", "error: Usage: /stop HANDLE\n")


async def test_files_above_the_message_limit_travel_whole_both_ways(standin, embed_host, tmp_path):
    flags = flags_of(await embed_host(standin, object_store="ask-uploads"))
    data = os.urandom(3 << 20)
    (tmp_path / "big.bin").write_bytes(data)
    ran = await piped("ask", *flags, "--file", "big.bin", "--out-dir", "new/dir", "@artifact 3000", cwd=tmp_path)
    assert (ran.code, ran.out) == (0, b"Report ready.")
    [thread] = standin.threads.values()
    assert thread.uploads["big.bin"] == data
    [saved] = (tmp_path / "new/dir").iterdir()
    assert (saved.name, saved.read_bytes()) == ("report.md", REPORT + REPORT[9:] * 2999)


@pytest.mark.slow
async def test_the_answer_arrives_although_its_host_is_killed(standin, start_host, nats_server):
    host = await start_host(standin)
    async with on_terminal("ask", "--nats-url", nats_server.url, "@tokens 20 0.1") as terminal:
        await terminal.shows("w1")
        host.kill()
        await start_host(standin)
        assert await terminal.ended() == 0
    assert " ".join(f"w{n}" for n in range(20)) in terminal.screen
    assert len(standin.runs) == 1


@pytest.mark.slow
async def test_a_nats_that_stays_away_ends_the_wait_and_says_how_to_come_back(nats_server, standin, embed_host):
    await embed_host(standin, nats_url=nats_server.url)
    env = os.environ | {"COSMO_DEERFLOW_CALLER_GRACE_S": "0.1"}
    async with on_terminal("ask", "--nats-url", nats_server.url, "@tokens 600 0.1", env=env) as terminal:
        await terminal.shows("w1")
        nats_server.child.kill()
        assert await terminal.ended() == 1
    nats_server.start()
    assert "did not come back" in terminal.screen and "--result h1_" in terminal.screen


@on_gateways
async def test_piped_input_goes_with_the_prompt_and_a_pipe_gets_every_message_of_the_answer(ask):
    both = await piped(*ask, "Review this", stdin=b"\xef\xbb\xbf-old\n+new")
    assert unwrapped(both.out.decode()) == "echo: Review this\n\n-old\n+new"

    def todos(status):
        return [["write_todos", {"todos": [{"content": "Write", "status": status}]}]]

    script = play({"calls": todos("in_progress")}, {"text": "REPORT", "calls": todos("completed")}, {"text": "Done."})
    assert (await piped(*ask, "--mode", "pro", script)).out == b"REPORT\n\nDone."


async def test_a_silent_stdin_is_given_up_on_aloud_unless_a_dash_asks_for_it(standin, embed_host):
    ask, (silent, speak) = ["ask", *flags_of(await embed_host(standin))], os.pipe()
    patient = asyncio.create_task(piped(*ask, "wait", "-", stdin=silent))
    hasty, command = await asyncio.gather(piped(*ask, "hi", stdin=silent), piped(*ask, "/models", stdin=silent))
    assert (hasty.code, unwrapped(hasty.out.decode())) == (0, "echo: hi") and "stdin was not read" in hasty.err
    assert command.code == 0 and "stdin" not in command.err
    os.write(speak, b"late")
    os.close(speak)
    assert unwrapped((await patient).out.decode()) == "echo: wait\n\nlate"
    os.close(silent)


@on_gateways
async def test_a_cut_answer_exits_1_and_gives_its_text_and_files_but_not_to_the_pipe(ask, tmp_path):
    path = "/mnt/user-data/outputs/a.md"
    write = {"calls": [["write_file", {"description": "x", "path": path, "content": "draft"}]]}
    script = play(
        write, {"calls": [["present_files", {"filepaths": [path]}]]}, {"text": "It began", "finish": "length"}
    )
    ran, records = await asyncio.gather(piped(*ask, script, cwd=tmp_path), piped(*ask, script, "--json", cwd=tmp_path))
    assert (ran.code, ran.out, (tmp_path / "a.md").read_text()) == (1, b"", "draft")
    assert "not the whole answer:\nIt began\nerror: " in ran.err
    end = records.records[-1]
    assert (end["outcome"], end["code"], end["answer"], end["partial"]) == ("failed", "INCOMPLETE", None, "It began")
    assert (await piped(*ask, "--continue", ran.after("--continue"), "@tokens 1")).code == 0


async def test_an_interrupted_queued_prompt_never_runs(standin, embed_host):
    ask = ["ask", *flags_of(await embed_host(standin, max_runs=1))]
    blocker = (await piped(*ask, "--detach", "@tokens 600 0.1")).out.decode().strip()
    async with on_terminal(*ask, "never") as terminal:
        await terminal.shows("Queued")
        terminal.type("\x03")
        assert await terminal.ended() == 130
    assert "withdrawn" in terminal.screen
    assert (await piped(*ask, "/stop", blocker)).out == b"The run is stopped."
    assert (await piped(*ask, "later")).code == 0 and len(standin.runs) == 2


async def test_what_is_typed_ahead_answers_no_question_and_a_slow_answer_still_counts(standin, embed_host):
    ask = ["ask", *flags_of(await embed_host(standin, query_timeout_s=0.01))]
    async with on_terminal(*ask, play({"sleep": 0.3} | asks("Delete 200 files?"))) as terminal:
        terminal.type("yes\nye")
        await terminal.shows("Delete 200 files?")
        await asyncio.sleep(0.1)
        terminal.type("no, @tokens 2\n")
        assert await terminal.ended() == 0
    assert (standin.model_calls("no, @tokens"), standin.model_calls("ye"), len(standin.runs)) == (1, 0, 2)


async def test_an_answer_is_for_the_question_that_was_shown_and_never_for_a_later_one(standin, embed_host, connect):
    host = await embed_host(standin)
    ask = ["ask", *flags_of(host), "--key", "k"]
    assert (await piped(*ask, play(asks("How many?", options=["2", "4", "8"])))).code == 3
    with pytest.raises(InputRequired, match="Delete"):
        await (await connect(host)).job(key="k").answer(play(asks("Delete?", options=["2", "4", "8"])))
    stale = await piped(*ask, "--result", "2")
    assert (stale.code, len(standin.runs)) == (1, 2) and "no open question" in stale.err
    assert "Delete?" in (await piped(*ask)).err
    assert (await piped(*ask, "--result", "2")).code in (0, 3) and standin.model_calls("\n4\n") == 1


@on_gateways
async def test_a_key_joins_follows_and_stops_its_job_and_is_this_user_s_alone(ask, state):
    key = f"weekly {secrets.token_hex(4)}"
    first, second = await asyncio.gather(*(piped(*ask, "--key", key, "--detach", "@tokens 600 0.1") for _ in "12"))
    assert first.out == second.out and first.out.startswith(b"h1_")
    other = await piped(
        *ask, "--key", key, "--result", env=os.environ | {"COSMO_DEERFLOW_KEY_SECRET": "another's own secret"}
    )
    assert other.code == 1 and "No such job" in other.err
    assert (await piped(*ask, "--key", key, "/stop")).out == b"The run is stopped."
    assert "stopped" in (await piped(*ask, "--result", "--key", key)).err
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in (state, *state.iterdir())} == {
        "cosmo-deerflow": 0o700,
        "key-secret": 0o600,
        "history.jsonl": 0o600,
    }
    over = await piped(*ask, "--budget", "150", "@loop 12", "--json")
    assert (over.code, over.records[-1]["code"]) == (1, "BUDGET_EXCEEDED")


@on_gateways
async def test_last_finds_a_job_whose_terminal_was_lost_then_answers_it_and_goes_on(ask):
    assert (await piped(*ask, "--last")).code == 2
    async with on_terminal(*ask, "@tokens 10 0.1") as terminal:
        await terminal.shows("Handle: h1_")
    assert (await piped(*ask, "--last")).out.decode() == words(10)
    assert (await piped(*ask, "--last", "--detach", "@options")).code == 0
    assert (await piped(*ask, "--last", "1")).code == 2  # nobody has seen its question
    assert (await piped(*ask, "--last")).code == 3
    assert unwrapped((await piped(*ask, "--last", "2")).out.decode()) == "echo: SQLite"
    history = unwrapped((await piped(*ask, "--last", "@history")).out.decode())
    assert history.endswith("@tokens 10 0.1 | @options | SQLite | @history")


@on_gateways
async def test_a_schema_gives_a_pipe_json_alone_and_citations_show_as_numbered_references(ask):
    ran = await piped(*ask, "--schema", '{"type": "object"}', play({"text": 'Sure: {"n": 1}. Anything else?'}))
    assert json.loads(ran.out) == {"n": 1}
    async with on_terminal(*ask, "@cite") as terminal:
        cited = await piped(*ask, "@cite")
        assert await terminal.ended() == 0
    reference = "References\n[1] NATS Docs https://example.com/nats  unseen"
    assert "NATS is a bus [1]." in terminal.screen and reference in terminal.screen and reference in cited.err
    assert cited.out.startswith(b"NATS is a bus [citation:NATS Docs](https://example.com/nats).")


@on_gateways
async def test_a_document_that_deerflow_did_not_convert_names_the_setting(ask, tmp_path):
    (tmp_path / "paper.pdf").write_bytes(b"%PDF-1.4")
    for more in ([], ["--detach"]):
        assert (
            "uploads.auto_convert_documents" in (await piped(*ask, "hi", "--file", tmp_path / "paper.pdf", *more)).err
        )


@on_gateways
async def test_an_answer_whose_file_is_missing_exits_1_and_is_not_piped(ask):
    presents = {"calls": [["present_files", {"filepaths": ["/mnt/user-data/outputs/gone.md"]}]]}
    ran = await piped(*ask, play(presents, {"text": "See the file."}))
    assert (ran.code, ran.out) == (1, b"") and "gone.md" in ran.err and "See the file." in ran.err
