"""A job's status, and its conversation's transcript."""

from tests.chaos.scripts import present
from tests.jobs.conftest import note, play, question


async def test_a_status_shows_what_a_job_has_done_while_it_runs_and_once_it_has_failed(gateway, replica):
    host, other = await replica(gateway), await replica(gateway)
    missing = {"calls": [["no_such_tool", {}]]}
    started = await host.detach(play(*present("a.md", "A"), missing, {"text": "Cut", "finish": "length", "sleep": 1.5}))
    await other.until_calls(started, 4)
    running = await other.status(started)
    assert (running["state"], running["error"], running["files"][0]["filename"]) == ("running", None, "a.md")
    assert [(call["name"], call["is_error"]) for call in running["tool_calls"][-2:]] == [
        ("present_files", False),
        ("no_such_tool", True),
    ]
    error = await other(action="result", handle=started["handle"])
    reply = await other.ok(action="status", handle=started["handle"])
    failed = reply["meta"]["job"]
    assert (failed["state"], failed["error"]["code"], failed["files"][0]["size"]) == ("failed", "INCOMPLETE", 1)
    assert (failed["tool_calls"], failed["usage"]) == (running["tool_calls"], error["usage"])
    assert failed["tokens"] > running["tokens"] >= 400
    assert all(part in reply["response"] for part in ("failed", "INCOMPLETE", "File: a.md", "no_such_tool {} (failed)"))


async def test_a_status_has_the_question_and_neither_it_nor_a_search_asks_deerflow(standin, replica):
    host, other = await replica(standin), await replica(standin)
    asked, running = await host("@ask", key="k"), await host.detach("@sleep 30")
    await other.jobs()
    before = standin.requests.total()
    status = (await other.ok(action="status", key="k"))["meta"]["job"]
    assert (status["state"], status["question"]["question"]) == ("input_required", asked["question"])
    assert (await other.status(running))["state"] == "running"
    assert len(await other.jobs(state="running", since="1h", search="sleep")) == 1
    assert standin.requests.total() == before


async def test_a_transcript_has_every_turn_in_order_and_each_turns_own_files(gateway, replica):
    host = await replica(gateway)
    first = await host.ok("One " + play(*present("a.md", "BUY"), {"text": "First."}), conversation="case")
    asked = await host("Two " + play(question("Which?"), {"text": "Second."}), conversation="case")
    await host.answer(asked, "Oslo")
    started = await host.detach("Three " + play(note(1), {"sleep": 30, "if_told": "Third."}), conversation="case")
    await host.until_calls(started, 1)
    await host.ok("only Europe", action="steer", handle=started["handle"])
    await host.ok(action="result", handle=started["handle"])
    await host("@fail 401", conversation="case")
    reply = await host.ok(action="transcript", handle=first["meta"]["handle"])
    lines = [line.partition(" @play")[0] for line in reply["response"].splitlines()[1:] if line]
    assert lines[:-1] == [
        *("## You", "One", "## DeerFlow", "First.", "*Files: a.md*", "*Tools that failed: read_file*"),
        *("## You", "Two", "## DeerFlow", "Which?", "## You", "Oslo", "## DeerFlow", "Second."),
        *("## You", "Three", "## You, while it worked", "only Europe", "## DeerFlow", "Third."),
        *("## You", "@fail 401"),
    ]
    assert lines[-1].startswith("*The job is failed: ")
    assert reply["meta"]["presented"] == [{"filename": "a.md", "size": 3, "handle": first["meta"]["handle"]}]
    latest = await host.ok(action="transcript", conversation="case", limit=2)
    assert "Three" in latest["response"] and "Oslo" not in latest["response"]
