"""A stock Synadia caller, through the whole path."""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.harness.callers import attached, until, unwrapped, words
from tests.harness.processes import SHARED

REPORT = b"# Report\n" + b"0123456789abcde\n" * 64


async def test_a_prompt_is_answered_between_its_run_and_its_summary(caller):
    heard = await caller.ask("hello")
    assert unwrapped(heard.answer) == "echo: hello"
    assert [status.partition(":")[0] for status in heard.statuses] == ["run", "usage", "summary"]
    assert heard.details("run")[0]["job_id"] == heard.details("summary")[0]["meta"]["job_id"]
    assert heard.details("usage")[-1]["total_tokens"] >= 102
    assert heard.details("summary")[0]["usage"] == {"input_tokens": 100, "output_tokens": 2, "total_tokens": 102}


async def test_tokens_come_while_the_run_goes_on(caller):
    heard, listening = caller.begin("@tokens 20 0.05")
    await until(lambda: heard.text)
    assert heard.text != words(20)
    assert (await listening).answer == words(20)


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("@odd", "a \n\n  b\u2028c\u2029\x85d\r\n数据🦌\tend"),
        ("@think", "The answer."),
        ("@tokens 5000", words(5000)),
        ("@loop 20", "Loop done."),
        ("a < b <thin", "echo: a < b <thin"),
    ],
    ids=lambda value: value[:12],
)
async def test_the_text_is_exact(caller, prompt, text):
    assert unwrapped((await caller.ask(prompt)).answer) == text


async def test_narration_is_set_apart_and_the_file_comes_whole(caller):
    heard = await caller.ask("@artifact")
    assert (heard.answer, heard.files) == ("Writing it. \n\nReport ready.", {"report.md": REPORT})
    assert [call["name"] for call in heard.details("tool_use")] == ["write_file", "present_files"]
    assert heard.details("tool_result") == [
        {"tool_use_id": call["id"], "is_error": False} for call in heard.details("tool_use")
    ]


async def test_without_streaming_only_the_final_answer_is_sent(caller):
    heard = await caller.ask("@artifact", stream=False)
    assert (heard.answer, heard.files) == ("Report ready.", {"report.md": REPORT})


async def test_a_later_turn_repeats_no_text_or_file(caller):
    first = await caller.ask("@artifact")
    second = await caller.ask(f"/continue {first.conversation} @tokens 2")
    assert (second.answer, second.files) == (words(2), {})


async def test_pro_mode_shows_its_plan(caller):
    heard = await caller.ask("/mode pro @todos")
    assert heard.answer == "Plan done."
    assert [[step["status"] for step in plan["steps"]] for plan in heard.details("plan")] == [
        ["in_progress"] * 2,
        ["completed"] * 2,
    ]


async def test_ultra_mode_shows_its_subagents_but_not_their_text(caller):
    heard = await caller.ask("@delegate", mode="ultra")
    assert heard.answer == "Subagent finished."
    assert [(s["state"], s["description"]) for s in heard.details("subagent")] == [
        ("started", "count"),
        ("completed", "count"),
    ]
    assert "w0" not in "".join(heard.statuses)


async def test_a_model_failure_is_an_error_with_the_providers_status(caller):
    heard = await caller.ask("@fail 401")
    assert (heard.code, heard.text, heard.details("summary")) == (500, "", [])
    assert "model failed" in heard.error and "401" in heard.error


async def test_a_conversation_goes_on_after_a_model_failure(caller):
    failed = await caller.ask("@fail 401")
    assert (await caller.ask("@tokens 2", conversation=failed.conversation)).answer == words(2)


async def test_an_attachment_reaches_deerflow(caller):
    heard = await caller.ask("@read 年报 1.txt", attachments=attached(("年报 1.txt", "收入 up".encode())))
    assert heard.answer == "FILE: 收入 up"


async def test_attachments_with_one_name_all_stay_readable(caller):
    first = await caller.ask("@read a.txt", attachments=attached(("a.txt", b"one"), ("a.txt", b"two")))
    go_on = {"conversation": first.conversation}
    third = await caller.ask("@read a_2.txt", attachments=attached(("a.txt", b"three")), **go_on)
    earlier = [(await caller.ask(f"@read {name}", **go_on)).answer for name in ("a.txt", "a_1.txt")]
    assert [first.answer, third.answer, *earlier] == ["FILE: one", "FILE: three", "FILE: one", "FILE: two"]


async def test_two_callers_never_see_each_others_conversation(caller):
    ann, bob = await asyncio.gather(caller.ask("secret of ann"), caller.ask("secret of bob"))
    assert "secret" not in (await caller.ask("@history")).answer
    history = (await caller.ask(f"/continue {ann.conversation} @history")).answer
    assert "secret of ann" in history and "secret of bob" not in history
    assert ann.conversation != bob.conversation


@pytest.mark.parametrize("prompt", ["/pdf-skill summarize", "/etc/hosts is what?", "/modest proposal", "/stop.it"])
async def test_other_slash_words_reach_deerflow_unchanged(standin, embed_host, prompt):
    host = await embed_host(standin)
    async with host.caller() as caller:
        await caller.ask(prompt)
    assert [run.prompt for run in standin.runs] == [prompt]


async def test_status_shows_the_load_and_the_gateway(served, caller):
    status = json.loads((await caller.nc.request(f"agents.status.df.{served.name}.default")).data)
    assert (status["max_runs"], status["queued"], status["gateway_reachable"]) == (256, 0, True)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="the protocol checker is absent")
def test_the_protocol_check_passes(served):
    check = [sys.executable, SHARED / "tools/protocol_check.py", served.nats_url, f"df.{served.name}", "@ask"]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 0 and " 0 failed" in result.stdout, result.stdout
