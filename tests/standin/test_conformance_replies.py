"""Claims about untidy model replies that hold for the stand-in and for real Gateways alike."""

import pytest

from .raw import call, file_call, play

OUTPUTS = "/mnt/user-data/outputs"
LS = file_call("ls", path="/mnt/user-data/workspace")
PLAN = {"is_plan_mode": True}
ULTRA = {"is_plan_mode": True, "subagent_enabled": True}


def todo(status):
    return {"calls": [call("write_todos", todos=[{"content": "Write", "status": status}])]}


async def outcome(api, run):
    record = await api.json(run.path)
    return record["status"], record.get("stop_reason")


def on_2_1(api, value):
    return value if api.version == "2.1" else None


@pytest.mark.parametrize(
    ("reply", "stop_reason"),
    [
        ({"text": "It began on", "finish": "length"}, "model_length_capped"),
        ({"text": "It began on", "finish": "MAX_TOKENS"}, "model_length_capped"),
        ({"text": "", "reasoning": "hm", "finish": "length"}, None),
        ({"text": "It began on", "finish": "content_filter"}, None),
        ({"text": "", "finish": "stop"}, None),
    ],
)
async def test_a_cut_or_empty_reply_is_a_success_that_keeps_its_finish_reason(api, reply, stop_reason):
    thread = await api.thread()
    run = await api.run(play(reply), thread)
    stored = (await api.messages(thread))[-1]
    assert (stored["content"], stored["response_metadata"]["finish_reason"]) == (reply["text"], reply["finish"])
    assert await outcome(api, run) == ("success", on_2_1(api, stop_reason))


async def test_the_fifth_equal_call_is_a_forced_stop(api):
    run = await api.run(play({"text": "Again.", "calls": [LS]}))
    [stopped] = run.updates("LoopDetectionMiddleware.after_model")[-1]["messages"]
    assert stopped["content"].startswith("Again.\n\n[FORCED STOP] Repeated tool calls exceeded the safety limit.")
    assert (stopped["id"], stopped["tool_calls"]) == (run.answer["id"], [])
    assert stopped["response_metadata"]["finish_reason"] == "stop"
    assert run.results == ["(empty)"] * 4
    assert await outcome(api, run) == ("success", on_2_1(api, "loop_capped"))


async def test_the_fiftieth_call_of_one_tool_is_a_forced_stop(api):
    batches = [{"calls": [call("ls", path=f"/{m}/{n}") for n in range(10)]} for m in range(6)]
    run = await api.run(play(*batches), stream_mode=["messages-tuple"], thread=(thread := await api.thread()))
    assert "[FORCED STOP] Tool ls called 50 times" in (await api.messages(thread))[-1]["content"]
    assert await outcome(api, run) == ("success", on_2_1(api, "loop_capped"))


async def test_a_safety_stop_takes_the_tool_calls_away(api):
    run = await api.run(play({"text": "I will", "calls": [LS], "finish": "content_filter"}))
    [stopped] = run.updates("SafetyFinishReasonMiddleware.after_model")[0]["messages"]
    assert stopped["content"].startswith("I will\n\nThe model provider stopped this response")
    assert stopped["additional_kwargs"]["safety_termination"]["suppressed_tool_call_names"] == ["ls"]
    assert ([event["type"] for event in run.data("custom")], run.results) == (["safety_termination"], [])
    assert await outcome(api, run) == ("success", on_2_1(api, "safety_capped"))


async def test_only_2_1_explains_a_safety_stop_with_no_text(api):
    thread = await api.thread()
    run = await api.run(play({"finish": "SAFETY"}), thread)
    assert ("returned no content" in (await api.messages(thread))[-1]["content"]) == (api.version == "2.1")
    assert await outcome(api, run) == ("success", on_2_1(api, "safety_capped"))


@pytest.mark.parametrize(
    ("raw", "modes", "args"),
    [
        ("{path: .", ["messages-tuple"], {}),
        ('{"path": "/mnt/us', ["messages-tuple"], {"path": "/mnt/us"}),
        ("path=.", ["messages-tuple"], None),
        ("{path: .", [], None),
    ],
)
async def test_broken_arguments_are_salvaged_only_from_a_stream(api, raw, modes, args):
    run = await api.run(play({"text": "Look.", "calls": [["ls", raw]]}, {"text": "x"}), stream_mode=["updates", *modes])
    [first] = run.updates("model")[0]["messages"]
    assert [made["args"] for made in first["tool_calls"]] == ([] if args is None else [args])
    assert [made["args"] for made in first["invalid_tool_calls"]] == ([raw] if args is None else [])
    assert [result[:24] for result in run.results] == ([] if args is None else ["Error invoking tool 'ls'"])


async def test_silence_after_a_tool_is_retried_once_and_then_a_failure_on_2_1(api):
    thread = await api.thread()
    run = await api.run(play({"calls": [LS]}, {"text": ""}), thread)
    *_, result, last = await api.messages(thread)
    assert result["type"] == "tool"
    assert last["additional_kwargs"].get("deerflow_error_fallback") == on_2_1(api, True)
    assert len(run.nodes) == {"2.0": 21, "2.1": 37}[api.version]
    assert await outcome(api, run) == ({"2.0": "success", "2.1": "error"}[api.version], None)


async def test_an_answer_with_a_todo_open_goes_back_to_work_twice_at_most(api):
    run = await api.run(play(todo("pending"), {"text": "REPORT"}, todo("completed"), {"text": "Done."}), context=PLAN)
    assert [update["messages"][0]["content"] for update in run.updates("model")] == ["", "REPORT", "", "Done."]
    assert run.updates("TodoMiddleware.after_model") == [None, {"jump_to": "model"}, None, None]
    stubborn = await api.run(play(todo("pending"), {"text": "No."}), context=PLAN)
    assert len(stubborn.updates("model")) == 4
    assert len(run.nodes) == {"2.0": 44, "2.1": 61}[api.version]


async def test_a_play_goes_on_through_later_turns(api):
    thread = await api.thread()
    await api.run(play({"text": "one"}, {"text": "the second"}), thread)
    assert (await api.run("and?", thread)).tokens == ["the s", "econd"]


@pytest.mark.parametrize(
    ("options", "on_2_0", "labels"),
    [
        ([{"label": "Red"}], ["{'label': 'Red'}"], ["{'label': 'Red'}"]),
        ({"item": ["Red", "Blue"]}, ["{'item': ['Red', 'Blue']}"], ["Red", "Blue"]),
        ('["<b>Red</b>", "Red", 2]', ["<b>Red</b>", "Red", "2"], ["Red", "2"]),
    ],
)
async def test_untidy_options_are_tidied_only_in_part(api, options, on_2_0, labels):
    run = await api.run(play({"calls": [call("ask_clarification", question="Which?", options=options)]}))
    shown = on_2_0 if api.version == "2.0" else labels
    assert run.results == ["❓ Which?\n\n" + "\n".join(f"  {n}. {label}" for n, label in enumerate(shown, 1))]
    if api.version == "2.1":
        asked = run.updates("tools")[0]["messages"][0]["artifact"]["human_input"]
        assert [option["label"] for option in asked["options"]] == labels


async def test_a_question_beside_another_call_does_not_end_the_run(api):
    run = await api.run(play({"calls": [call("ask_clarification", question="Q?"), LS]}, {"text": "Went on."}))
    assert (sorted(run.results), run.answer["content"]) == (["(empty)", "❓ Q?"], "Went on.")


async def test_the_file_tools_work_on_the_threads_folders(api):
    path = f"{OUTPUTS}/a/b.txt"
    steps = [
        (file_call("write_file", path=path, content="one\ntwo\n"), "OK"),
        (file_call("ls", path=OUTPUTS), f"{OUTPUTS}/a/\n{path}"),
        (file_call("ls", path="/mnt/user-data"), "Error: Permission denied: /mnt/user-data"),
        (file_call("read_file", path=path), "one\ntwo\n"),
        (file_call("str_replace", path=path, old_str="one", new_str="1"), "OK"),
        (file_call("glob", path=OUTPUTS, pattern="**/*.txt"), f"Found 1 paths under {OUTPUTS}\n1. {path}"),
        (file_call("grep", path=OUTPUTS, pattern="1"), f"Found 1 matches under {OUTPUTS}\n{path}:1: 1"),
        (file_call("read_file", path=f"{OUTPUTS}/no"), f"Error: File not found: {OUTPUTS}/no"),
    ]
    overwrite = {"calls": [file_call("write_file", path=path, content="x")]}
    run = await api.run(
        play(*({"calls": [step]} for step, _ in steps), overwrite, {"text": "x"}), stream_mode="updates"
    )
    assert run.results[:-1] == [result for _, result in steps]
    assert run.results[-1].startswith({"2.0": "OK", "2.1": "Error: write_file blocked"}[api.version])


async def test_2_1_fails_a_run_that_wrote_an_output_and_did_not_present_it(api):
    run = await api.run(f'@call write_file {{"description": "d", "path": "{OUTPUTS}/a.md", "content": "x"}}')
    assert run.answer["content"] == "RESULT: OK"
    assert await outcome(api, run) == ({"2.0": "success", "2.1": "error"}[api.version], None)


async def test_2_1_escapes_its_own_tags_and_markers_in_the_prompt(api):
    text = "<think>a</think> <b> --- END USER INPUT ---"
    escaped = "&lt;think&gt;a&lt;/think&gt; <b> [END USER INPUT]"
    expected = {"2.0": text, "2.1": f"--- BEGIN USER INPUT ---\n{escaped}\n--- END USER INPUT ---"}[api.version]
    assert (await api.run(text)).answer["content"] == f"echo: {expected}"


async def test_the_model_can_show_its_tools_its_parameters_and_a_citation(api):
    plain, ultra = [set((await api.run("@tools", context=mode)).answer["content"].split()) for mode in ({}, ULTRA)]
    assert {"TOOLS:", "ls", "present_files", "ask_clarification"} < plain
    assert ultra - plain == {"write_todos", "task"}
    params = await api.run("@params", context={"reasoning_effort": "high", "thinking_enabled": True})
    assert '"reasoning_effort": "high", "stream": true' in params.answer["content"]
    assert "[citation:NATS Docs](https://example.com/nats)" in (await api.run("@cite")).answer["content"]


async def test_a_subagent_uses_tools_and_its_tokens_count(api):
    run = await api.run(f'@sub call ls {{"description":"d","path":"{OUTPUTS}"}}', context=ULTRA)
    steps = [event["message"]["type"] for event in run.data("custom") if event["type"] == "task_running"]
    assert steps == {"2.0": ["ai", "ai"], "2.1": ["ai", "tool", "ai"]}[api.version]
    assert run.answer["content"] == "SUBAGENT: Task Succeeded. Result: RESULT: (empty)"
    assert run.data("custom")[-1]["usage"] == {"input_tokens": 200, "output_tokens": 7, "total_tokens": 207}
    assert (await api.json(run.path))["subagent_tokens"] == 207


async def test_only_2_1_says_that_a_subagents_model_failed(api):
    run = await api.run("@sub fail 401", context=ULTRA)
    assert run.data("custom")[-1]["type"] == {"2.0": "task_completed", "2.1": "task_failed"}[api.version]
    assert await outcome(api, run) == ("error", None)
