"""Claims about runs that hold for the stand-in and for real Gateways alike."""

import pytest

ULTRA = {"is_plan_mode": True, "subagent_enabled": True}


def seen_by_model(api, text):
    return f"--- BEGIN USER INPUT ---\n{text}\n--- END USER INPUT ---" if api.version == "2.1" else text


async def test_a_run_streams_numbered_frames_from_metadata_to_end(api):
    thread = await api.thread()
    run = await api.run("hello", thread, metadata={"tag": "a"})
    first, *_, last = run.frames
    assert (first.event, last.event, last.id) == ("metadata", "end", None)
    assert run.path == f"{thread}/runs/{first.data['run_id']}"
    assert [frame.seq for frame in run.frames[:-1]] == list(range(len(run.frames) - 1))
    assert run.tokens == ["echo: ", seen_by_model(api, "hello")]
    assert run.answer["content"] == "".join(run.tokens)
    assert len(run.nodes) == {"2.0": 14, "2.1": 20}[api.version]
    assert bool(run.chunks("TitleMiddleware.after_model")) == (api.version == "2.0")
    assert run.updates("TokenUsageMiddleware.after_model")[0]["messages"][0]["id"] == run.answer["id"]
    token = next(f for f in run.frames if f.event == "messages" and f.data[0]["content"] == "echo: ")
    assert 1000 < token.size < 1200

    record = await api.json(run.path)
    assert (record["status"], record["metadata"], record["lead_agent_tokens"]) == (
        "success",
        {"tag": "a"},
        102,
    )
    assert record["total_tokens"] == {"2.0": 204, "2.1": 102}[api.version]
    values = (await api.json(f"{thread}/state"))["values"]
    reminder, human, answer = values["messages"]
    assert reminder["type"] == {"2.0": "human", "2.1": "system"}[api.version]
    assert reminder["additional_kwargs"]["hide_from_ui"]
    assert human["additional_kwargs"]["run_id"] == record["run_id"]
    assert answer["content"] == run.answer["content"]
    assert values["title"]


async def test_a_second_run_replays_the_first_and_is_listed_before_it(api):
    thread = await api.thread()
    first = await api.run("one", thread)
    checkpoint_id = (await api.json(f"{thread}/state"))["checkpoint_id"]
    second = await api.run("@history", thread)
    replayed = second.updates("ThreadDataMiddleware.before_agent")[0]["messages"]
    assert [m["content"] for m in replayed[1:]] == ["one", first.answer["content"], "@history"]
    assert second.answer["content"].endswith(f"one | {seen_by_model(api, '@history')}")
    assert [f"{thread}/runs/{r['run_id']}" for r in await api.json(f"{thread}/runs")] == [
        second.path,
        first.path,
    ]
    [old] = (await api.post(f"{thread}/history", json={"limit": 5, "before": checkpoint_id})).json()
    assert old["checkpoint_id"] == checkpoint_id
    assert [m["id"] for m in old["values"]["messages"]] == [m["id"] for m in replayed[:3]]


async def test_given_a_history_on_a_new_thread_2_0_answers_the_oldest_message(api):
    turns = [("human", "old"), ("ai", "reply"), ("human", "new")]
    run = await api.run([{"type": kind, "content": text} for kind, text in turns])
    assert run.answer["content"] == "echo: " + seen_by_model(api, "old" if api.version == "2.0" else "new")


async def test_unicode_line_separators_arrive_unescaped(api):
    response = await api.start(await api.thread(), "@odd")
    assert '"content": "c\u2029"'.encode() in response.content


async def test_reasoning_stays_out_of_the_content(api):
    run = await api.run("@think")
    assert "".join(c["additional_kwargs"].get("reasoning_content", "") for c in run.chunks()) == "private reasoning"
    assert run.tokens == ["The ", "answer."]


async def test_a_question_ends_the_run_with_a_tool_message(api):
    run = await api.run("@options")
    [question] = run.updates("tools")[-1]["messages"]
    assert question["name"] == "ask_clarification"
    assert question["content"] == "🔀 Both would work.\n\nWhich database?\n\n  1. PostgreSQL\n  2. SQLite"
    assert run.answer["tool_calls"][0]["args"]["options"] == ["PostgreSQL", "SQLite"]
    if api.version == "2.0":
        assert question["artifact"] is None
    else:
        asked = question["artifact"]["human_input"]
        assert (asked["input_mode"], asked["request_id"]) == ("choice_with_other", question["id"])
        assert asked["options"][1] == {"id": "option-2", "label": "SQLite", "value": "SQLite"}
    assert (await api.json(run.path))["status"] == "success"


async def test_only_2_1_renders_a_form(api):
    [question] = (await api.run("@form")).updates("tools")[-1]["messages"]
    assert ("City (required)" in question["content"]) == (api.version == "2.1")
    if api.version == "2.1":
        fields = question["artifact"]["human_input"]["fields"]
        assert [(f["name"], f["required"]) for f in fields] == [
            ("city", True),
            ("days", False),
            ("cabin", False),
        ]


async def test_todos_come_as_whole_lists(api):
    run = await api.run("@todos", context=ULTRA)
    statuses = [[todo["status"] for todo in update["todos"]] for update in run.updates("tools")]
    assert statuses == [["in_progress"] * 2, ["completed"] * 2]
    assert len(run.nodes) == {"2.0": 39, "2.1": 53}[api.version]


async def test_a_subagent_reports_through_custom_events(api):
    run = await api.run("@delegate", context=ULTRA)
    assert [event["type"] for event in run.data("custom")] == [
        "task_started",
        "task_running",
        "task_completed",
    ]
    assert run.data("custom")[-1]["result"] == "w0 w1 w2 w3 w4 "
    assert run.tokens == ["Subagent ", "finished."]


async def test_the_recursion_limit_counts_every_node(api):
    run = await api.run("@loop 9", config={"recursion_limit": 25})
    assert len(run.nodes) == 25
    assert [frame.event for frame in run.frames[-2:]] == ["error", "end"]
    assert run.data("error")[0]["name"] == "GraphRecursionError"
    assert (await api.json(run.path))["status"] == "error"
    [event] = await api.json(f"{run.path}/events?event_types=run.error")
    assert event["content"] == run.data("error")[0]["message"]
    assert event["metadata"]["error_type"] == "GraphRecursionError"


async def test_a_model_failure_is_a_message_and_taints_later_runs_on_2_0(api):
    thread = await api.thread()
    run = await api.run("@fail 401", thread)
    assert run.data("error") == []
    assert run.answer["additional_kwargs"] == {
        "deerflow_error_fallback": True,
        "error_type": "AuthenticationError",
        "error_reason": "generic",
        "error_detail": "Error code: 401 - {'error': {'message': 'scripted failure'}}",
    }
    assert (await api.json(run.path))["status"] == "error"
    later = await api.run("hi", thread)
    assert (await api.json(later.path))["status"] == {"2.0": "error", "2.1": "success"}[api.version]


async def test_an_unknown_agent_is_an_error_event_that_leaves_no_trace(api):
    thread = await api.thread()
    run = await api.run("hi", thread, assistant_id="nobody")
    assert [frame.event for frame in run.frames] == ["metadata", "error", "end"]
    assert run.data("error")[0]["name"] == "FileNotFoundError"
    assert not (await api.json(f"{thread}/state"))["values"].get("messages")
    assert await api.json(f"{run.path}/events?event_types=run.error") == []


async def test_a_bad_request_starts_no_run(api):
    thread = await api.thread()
    assert (await api.start("/api/threads/no-such-thread")).status_code == 404
    assert (await api.start(thread, context={"model_name": "nope"})).status_code == 400
    assert (await api.start(thread, on_disconnect="x")).json()["detail"][0]["loc"] == [
        "body",
        "on_disconnect",
    ]
    enqueue = await api.start(thread, multitask_strategy="enqueue")
    assert enqueue.status_code == {"2.0": 501, "2.1": 422}[api.version]
    assert await api.json(f"{thread}/runs") == []


@pytest.mark.parametrize(("name", "value"), [("foo", 1), ("stream_resumable", True), ("stream_mode", ["messages"])])
async def test_2_1_names_the_field_that_2_0_accepts(api, name, value):
    response = await api.start(await api.thread(), **{name: value})
    if api.version == "2.0":
        assert b"event: messages\n" in response.content
    else:
        assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body", name])


async def test_the_default_stream_mode_is_values(api):
    run = await api.run("hi", stream_mode=None)
    assert {frame.event for frame in run.frames} == {"metadata", "values", "end"}
    assert run.data("values")[-1]["messages"][-1]["content"] == "echo: " + seen_by_model(api, "hi")


async def test_a_thread_is_busy_until_its_run_is_cancelled(api):
    thread = await api.thread()
    async with api.running(thread) as (run, frames):
        assert (await api.start(thread)).status_code == 409
        assert thread in await api.search(status="running")
        assert (await api.json(run))["status"] == "running"
        assert (await api.post(f"{run}/cancel")).status_code == 202
        assert [frame.event async for frame in frames][-1] == "end"
        assert (await api.json(run))["status"] == "interrupted"
        assert (await api.post(f"{run}/cancel?wait=true")).status_code == 204
    assert (await api.json(f"{thread}/state"))["values"]["messages"][-1]["type"] == "human"


async def test_the_interrupt_strategy_replaces_a_run(api):
    thread = await api.thread()
    async with api.running(thread) as (first, _):
        second = await api.run("hi", thread, multitask_strategy="interrupt")
        assert [(await api.json(run))["status"] for run in (first, second.path)] == ["interrupted", "success"]


async def test_only_2_0_deletes_a_thread_mid_run(api):
    thread = await api.thread()
    async with api.running(thread, "@tokens 20 0.1"):
        assert (await api.delete(thread)).status_code == {"2.0": 200, "2.1": 409}[api.version]


async def test_a_finished_run_can_be_joined_but_not_cancelled(api):
    run = await api.run("hi")
    assert (await api.join(run.path, run.frames[5].id)).frames == run.frames[6:]
    assert (await api.join(run.path, "not-an-id")).frames == run.frames
    assert (await api.post(f"{run.path}/cancel")).status_code == 409
    assert (await api.get(f"{run.path}x/join")).status_code == 404


async def test_a_join_from_before_the_buffer_is_a_gap_on_2_1_and_a_jump_on_2_0(api):
    run = await api.run("@tokens 300")
    while (await api.join(run.path)).frames[-1].event != "end":
        pass  # The burst may overrun a join too, while the run lasts.
    kept = await api.join(run.path)
    assert len(kept.frames) == 256 + 1
    late = await api.join(run.path, run.frames[0].id)
    if api.version == "2.0":
        assert late.frames == kept.frames
    else:
        [gap] = late.frames
        assert (gap.event, gap.id, gap.data["requested_event_id"]) == ("gap", None, run.frames[0].id)
        assert gap.data["earliest_available_event_id"] == kept.frames[0].id
