"""Claims about listing, counting and resuming that hold for the stand-in and for real Gateways alike."""

from uuid import uuid4

from .raw import file_call, play, run_body, until

LS = {"calls": [file_call("ls", path="/mnt/user-data/workspace")]}


async def next_model_call(frames):
    async for frame in frames:
        if frame.event == "updates" and "DeerFlowSummarizationMiddleware.before_model" in frame.data:
            return


async def test_a_search_shows_the_title_and_status_that_a_run_left(api):
    group = uuid4().hex
    done, failed, new = [await api.thread(group=group) for _ in range(3)]
    await api.run("@fail 401", failed)
    await api.run("hi", done)
    found = (await api.post("/api/threads/search", json={"metadata": {"group": group}})).json()
    assert [f"/api/threads/{thread['thread_id']}" for thread in found] == [done, failed, new]
    assert [(t["status"], list(t["values"])) for t in found] == [
        ("idle", ["title"]),
        ("error", ["title"]),
        ("idle", []),
    ]
    assert await api.search(metadata={"group": group}, status="error") == [failed]


async def test_a_search_tells_null_from_absent_and_a_number_from_a_string(api):
    group = uuid4().hex
    null, text, number = [await api.thread(group=group, v=value) for value in (None, "2", 2)]
    await api.thread(group=group)
    for value, thread in ((None, null), ("2", text), (2, number)):
        assert await api.search(metadata={"group": group, "v": value}) == [thread]


async def test_reserved_metadata_keys_are_dropped(api):
    assert (await api.json(await api.thread(user_id="a", owner_id="b", kept=1)))["metadata"] == {"kept": 1}


async def test_a_deleted_thread_leaves_its_runs_and_loses_its_files(api):
    thread = await api.thread()
    [file] = (await api.upload(thread, {"a.txt": b"1"})).json()["files"]
    run = await api.run("hi", thread)
    await api.delete(thread)
    record = await api.json(run.path)
    assert record["kwargs"] == {key: run_body("hi")[key] for key in ("input", "config")}
    assert record["created_at"] < record["updated_at"]
    assert (await api.get(file["artifact_url"])).status_code == 404
    again = await api.post("/api/threads", json={"thread_id": record["thread_id"]})
    assert (again.json()["status"], await api.messages(thread)) == ("idle", [])
    assert [listed["run_id"] for listed in await api.json(f"{thread}/runs")] == [record["run_id"]]


async def test_only_2_1_shows_tokens_mid_run_and_a_cancelled_run_leaves_the_threads_usage(api):
    thread = await api.thread()
    await api.run("hi", thread)
    before = (await api.json(f"{thread}/token-usage"))["total_tokens"]
    async with api.running(thread, play(LS, {"sleep": 60})) as (run, frames):
        await next_model_call(frames)
        assert (await api.json(run))["total_tokens"] == {"2.0": 0, "2.1": 105}[api.version]
        active = await api.json(f"{thread}/token-usage?include_active=true")
        assert (active["total_runs"], active["total_tokens"] - before) == (2, {"2.0": 0, "2.1": 105}[api.version])
    assert (await api.json(run))["total_tokens"] == 105
    usage = await api.json(f"{thread}/token-usage")
    assert (usage["total_runs"], usage["by_model"]) == (1, {"scripted": {"tokens": before, "runs": 1}})
    assert usage["by_caller"] == {"lead_agent": 102, "subagent": 0, "middleware": before - 102}


async def test_a_run_with_no_input_goes_on_from_the_stored_messages(api):
    thread = await api.thread()
    async with api.running(thread, play(LS, {"text": "Late.", "sleep": 0.3})) as (first, frames):
        await next_model_call(frames)
    resumed = await api.run("", thread, input=None)
    assert (resumed.nodes[0], resumed.answer["content"]) == ("ThreadDataMiddleware.before_agent", "Late.")
    _, human, *rest = await api.messages(thread)
    assert [message["type"] for message in rest] == ["ai", "tool", "ai"]
    assert first.endswith(human["additional_kwargs"]["run_id"])


async def test_a_run_with_no_input_takes_over_a_prompt_that_has_no_reply(api):
    thread = await api.thread()
    async with api.running(thread, "@tokens 4 0.1"):
        pass
    resumed = await api.run("", thread, input=None)
    _, human, answer = await api.messages(thread)
    assert resumed.path.endswith(human["additional_kwargs"]["run_id"])
    assert answer["content"] == "w0 w1 w2 w3 "


async def test_a_subagents_tokens_show_once_it_has_ended(spare):
    task = {"calls": [file_call("task", prompt="@tokens 5", subagent_type="general-purpose")]}
    async with spare.running(await spare.thread(), play(task, {"sleep": 60}), context={"subagent_enabled": True}) as (
        run,
        _,
    ):

        async def subagent_tokens():
            return (await spare.json(run))["subagent_tokens"]

        assert await until(subagent_tokens) == 105


async def test_a_threads_own_status_misleads_during_a_run_and_after_a_cancel(api):
    thread = await api.thread()
    async with api.running(thread):
        assert (await api.json(thread))["status"] == {"2.0": "idle", "2.1": "interrupted"}[api.version]
    assert (await api.json(thread))["status"] == {"2.0": "error", "2.1": "interrupted"}[api.version]
    assert ("title" in (await api.json(thread))["values"]) == (api.version == "2.1")
    async with api.running(thread):
        pass
    assert (await api.json(thread))["status"] == "error"
    assert (await api.json(f"{thread}/state"))["next"] == {"2.0": [], "2.1": ["model"]}[api.version]


async def test_a_run_whose_input_removes_a_failure_asks_the_model_again(api):
    thread = await api.thread()
    failure = (await api.run("@fail 401", thread)).answer
    again = (await api.run([{"type": "remove", "id": failure["id"], "content": ""}], thread)).answer
    assert again["id"] != failure["id"]
    assert [message["id"] for message in await api.messages(thread) if message["type"] == "ai"] == [again["id"]]
