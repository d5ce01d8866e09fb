"""The stand-in's own options and controls, and what would harm or take too long on a real Gateway."""

import asyncio
import ssl
import sys
from datetime import timedelta

import httpx
import pytest
import trustme

from cosmo_deerflow.testing import StandInGateway

from .conftest import ACCOUNT
from .raw import Client, frames_of, run_body


async def test_five_bad_logins_lock_out_the_right_password(serve):
    gateway, api = await serve(login=ACCOUNT)
    assert [(await api.login(ACCOUNT[0], "wrong")).status_code for _ in range(5)] == [401] * 5
    assert (await api.login(*ACCOUNT)).status_code == 429
    assert gateway.logins == 6


async def test_an_expired_login_is_refused_until_the_next(serve):
    gateway, api = await serve(login=ACCOUNT)
    await api.login(*ACCOUNT)
    gateway.expire_logins()
    assert (await api.get("/api/models")).json()["detail"]["code"] == "token_expired"
    await api.login(*ACCOUNT)
    assert (await api.get("/api/models")).status_code == 200


async def test_what_was_asked_can_be_inspected(serve):
    gateway, api = await serve()
    await api.run("hello", await api.thread(owner="me"), metadata={"tag": 1})
    [run] = gateway.runs
    assert (run.prompt, run.status, run.metadata) == ("hello", "success", {"tag": 1})
    assert run.body == run_body("hello", metadata={"tag": 1})
    assert (gateway.threads[run.thread_id].metadata, gateway.threads[run.thread_id].runs) == (
        {"owner": "me"},
        [run],
    )
    assert gateway.requests == {
        ("POST", "/api/threads"): 1,
        ("POST", "/api/threads/{thread_id}/runs/stream"): 1,
    }


async def test_memory_and_a_threads_age_can_be_set(serve):
    gateway, api = await serve()
    older, newer = await api.thread(), await api.thread()
    gateway.memory = True
    gateway.threads[newer.rpartition("/")[2]].updated_at -= timedelta(days=1)
    assert (await api.json("/api/memory/config"))["enabled"] is True
    assert await api.search() == [older, newer]


async def test_a_foreign_worker_refuses_join_and_cancel_and_the_run_goes_on(serve):
    gateway, api = await serve()
    async with api.running(await api.thread()) as (run, _):
        gateway.foreign_worker = True
        assert (await api.get(f"{run}/join")).status_code == 409
        assert (await api.post(f"{run}/cancel")).status_code == 409
        assert gateway.runs[0].status == "running"


@pytest.mark.parametrize(("version", "humans"), [("2.0", []), ("2.1", ["two"])])
async def test_a_summary_drops_earlier_runs_which_history_still_has(serve, version, humans):
    gateway, api = await serve(version=version)
    thread = await api.thread()
    await api.run("one", thread)
    last = await api.run("two", thread)
    before = await api.json(f"{thread}/state")
    gateway.summarize(gateway.runs[0].thread_id)
    after = (await api.json(f"{thread}/state"))["values"]["messages"]
    assert [m["content"] for m in after if "run_id" in m["additional_kwargs"]] == humans
    assert [m["id"] for m in after if m["type"] == "ai"] == [last.answer["id"]]
    [old] = (await api.post(f"{thread}/history", json={"limit": 1, "before": before["checkpoint_id"]})).json()
    assert old["values"]["messages"] == before["values"]["messages"]


async def test_a_burst_is_a_gap_on_2_1_and_the_run_goes_on(serve):
    gateway, api = await serve()
    run = await api.run("@tokens 300", on_disconnect="cancel")
    assert run.frames[-1].event == "gap"
    assert run.frames[-1].data["requested_event_id"] == run.frames[-2].id
    assert len((await api.join(run.path)).answer["content"].split()) == 300
    assert gateway.runs[0].status == "success"


async def test_a_burst_loses_tokens_silently_on_2_0(serve):
    _, api = await serve(version="2.0")
    run = await api.run("@tokens 300")
    assert run.frames[-1].event == "end"
    assert len(run.tokens) < len(run.answer["content"].split()) == 300


async def test_a_large_buffer_carries_a_burst_whole(serve):
    _, api = await serve(buffer_events=8192)
    assert (await api.run("@tokens 5000")).tokens == [f"w{n} " for n in range(5000)]


async def test_a_long_loop_does_not_overrun_a_reader(serve):
    _, api = await serve()
    run = await api.run("@loop 40")
    assert (len(run.updates("tools")), run.answer["content"]) == (40, "Loop done.")


async def test_after_a_retry_the_text_restarts_under_a_new_id(serve):
    _, api = await serve()
    run = await api.run("@retry")
    assert run.tokens == ["Lost ", "start ", "Whole ", "answer."]
    assert [c["id"] == run.answer["id"] for c in run.chunks() if c["content"]] == [False, False, True, True]
    assert [event["type"] for event in run.data("custom")] == ["llm_retry"]


@pytest.mark.parametrize("prompt", ["@fail 500", "@tokens many", "@sleep"])
async def test_a_server_error_or_a_malformed_directive_fails_after_two_retries(serve, prompt):
    _, api = await serve()
    run = await api.run(prompt)
    assert [event["attempt"] for event in run.data("custom")] == [1, 2]
    assert run.answer["additional_kwargs"]["error_reason"] == "transient"


async def test_silence_brings_heartbeats_and_leaving_cancels_by_default(serve):
    gateway, api = await serve(heartbeat_s=0.01)
    body = run_body("@sleep 600")
    del body["on_disconnect"]
    async with api.stream("POST", f"{await api.thread()}/runs/stream", json=body) as response:
        await anext(frame async for frame in frames_of(response) if frame.event == "heartbeat")
        task = gateway.runs[0].task
    await asyncio.wait([task])
    assert gateway.runs[0].status == "interrupted"


@pytest.mark.parametrize(("version", "event"), [("2.0", "heartbeat"), ("2.1", "end")])
async def test_after_retention_a_join_gets_none_of_the_run(serve, version, event):
    _, api = await serve(version=version, retain_s=0, heartbeat_s=0.01)
    run = await api.run("hi")
    assert run.answer
    async with api.stream("GET", f"{run.path}/join") as response:
        assert (await anext(frames_of(response))).event == event


async def test_a_rollback_removes_the_replaced_runs_message(serve):
    gateway, api = await serve()
    thread = await api.thread()
    async with api.running(thread):
        await api.run("hi", thread, multitask_strategy="rollback")
    messages = gateway.threads[gateway.runs[0].thread_id].messages
    assert [m["content"] for m in messages if m["type"] == "human"] == ["hi"]


async def test_only_the_latest_hundred_runs_are_listed(serve):
    gateway, api = await serve()
    thread = await api.thread()
    for _ in range(101):
        await api.start(thread, stream_mode=["custom"])
    assert [run["run_id"] for run in await api.json(f"{thread}/runs")] == [r.run_id for r in gateway.runs[:0:-1]]


async def test_files_of_50_mib_go_both_ways_and_an_overwrite_changes_the_etag(serve):
    gateway, api = await serve()
    thread = await api.thread()
    await api.run("@artifact 51200", thread)
    url = f"{thread}/artifacts/mnt/user-data/outputs/report.md?download=true"
    report = await api.get(url)
    assert len(report.content) == (50 << 20) + len("# Report\n")
    await api.post(f"{thread}/uploads", files={"files": ("large.bin", report.content[: 50 << 20])})
    stored = gateway.threads[gateway.runs[0].thread_id]
    assert stored.uploads == {"large.bin": report.content[: 50 << 20]}
    stored.outputs["report.md"] = b"new"
    changed = await api.get(url)
    assert (changed.content, changed.headers["ETag"] != report.headers["ETag"]) == (b"new", True)


async def test_with_authentication_off_only_the_right_token_counts(serve):
    gateway, api = await serve(internal_token="right")
    for token in ("right", "wrong"):
        async with api.as_owner("alice", token) as client:
            await client.thread()
    assert [thread.user_id for thread in gateway.threads.values()] == ["alice", "default"]
    assert (await api.json("/api/v1/auth/me"))["id"] == "default"


async def test_memory_is_stored_but_not_injected_with_injection_off(serve):
    gateway, api = await serve(memory=True, memory_injection=False, memory_debounce_s=0)
    await api.run("@remember tea")
    assert (await api.run("@recall")).answer["content"] == "MEMORY: none"
    assert gateway.facts() == ["fact:tea"]
    gateway.memory_mode = "tool"
    config = await api.json("/api/memory/config")
    assert (config["injection_enabled"], config["mode"]) == (False, "tool")


async def test_a_custom_agent_is_listed_and_runs(serve):
    _, api = await serve(agents=["analyst"])
    listed = (await api.post("/api/assistants/search", json={})).json()
    assert [assistant["assistant_id"] for assistant in listed] == ["lead_agent", "analyst"]
    assert (await api.run("@tokens 1", assistant_id="analyst")).tokens == ["w0 "]


async def test_upload_limits_and_a_forbidden_file_can_be_set(serve):
    _, api = await serve(max_files=3, max_file_bytes=4, max_upload_bytes=10, forbidden_files={"0"})
    thread = await api.thread()
    assert await api.json(f"{thread}/uploads/limits") == {"max_files": 3, "max_file_size": 4, "max_total_size": 10}
    for sizes, status in (([1] * 4, 413), ([5], 413), ([4, 4, 3], 413), ([4, 4, 2], 200)):
        assert (await api.upload(thread, {str(n): bytes(size) for n, size in enumerate(sizes)})).status_code == status
    uploads = f"{thread}/artifacts/mnt/user-data/uploads"
    assert [(await api.get(f"{uploads}/{name}")).status_code for name in "01"] == [403, 200]


async def test_on_postgres_a_nul_breaks_search_until_its_thread_is_deleted_and_fails_a_run(serve):
    _, api = await serve(database="postgres")
    good, bad = await api.thread(key="\\u0000"), await api.thread(key={"deep": ["a\0"]})
    assert (await api.post("/api/threads/search", json={})).status_code == 500
    await api.delete(bad)
    assert await api.search() == [good]
    assert (await api.run("a\0b")).data("error")


async def test_the_browser_adds_a_frame_to_the_artifacts(serve):
    _, api = await serve(browser=True)
    thread = await api.thread()
    [frame] = (await api.run("@call browser_navigate", thread)).updates("tools")[0]["artifacts"]
    assert frame.startswith("/mnt/user-data/outputs/.browser-frames/")
    assert (await api.get(f"{thread}/artifacts{frame}")).headers["Content-Type"] == "image/jpeg"


async def test_a_background_run_follows_a_question_with_a_hidden_prompt(serve):
    gateway, api = await serve()
    thread = await api.thread()
    await api.run("@ask", thread)
    run = await gateway.add_background_run(gateway.runs[0].thread_id, "It is done.")
    latest, _ = await api.json(f"{thread}/runs")
    assert (latest["run_id"], list(latest["metadata"])) == (run.run_id, ["mcp_task_notification"])
    *_, hidden, answer = await api.messages(thread)
    assert (hidden["additional_kwargs"]["hide_from_ui"], answer["content"]) == (True, "It is done.")


async def test_a_threads_folders_can_be_assigned(serve):
    gateway, api = await serve()
    thread = await api.thread()
    [stored] = gateway.threads.values()
    stored.uploads = {"a": b"in"}
    stored.outputs |= {"a": b"out"}
    served = [await api.get(f"{thread}/artifacts/mnt/user-data/{folder}/a") for folder in ("uploads", "outputs")]
    assert [response.content for response in served] == [b"in", b"out"]


async def test_closing_cuts_an_open_stream_short():
    gateway = await StandInGateway().__aenter__()
    async with Client(gateway.url) as api:
        thread = await api.thread()
        async with api.stream("POST", f"{thread}/runs/stream", json=run_body("@sleep 600")) as response:
            await gateway.__aexit__(None, None, None)
            with pytest.raises(httpx.RemoteProtocolError):
                await response.aread()
    assert gateway.runs[0].task is None


async def test_https_sets_secure_cookies():
    authority = trustme.CA()
    server, client = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    async with (
        StandInGateway(login=ACCOUNT, ssl=server) as gateway,
        Client(gateway.url, verify=client) as api,
    ):
        await api.login(*ACCOUNT)
        assert [cookie.secure for cookie in api.cookies.jar] == [True, True]


async def test_the_command_prints_its_url_and_serves_until_sigterm(tmp_path):
    (config := tmp_path / "extensions_config.json").write_text('{"mcpServers": {"bus": {"type": "http"}}}')
    options = ["--version", "2.0", "--login", "a@example.com:pass:word", "--memory", "--buffer-events", "9"]
    options += ["--account", "b@example.com:word", "--internal-token", "t", "--extensions-config", config]
    command = [sys.executable, "-m", "cosmo_deerflow.testing", *options]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        async with Client((await process.stdout.readline()).decode().strip()) as api:
            await api.login("a@example.com", "pass:word")
            assert (await api.json("/api/memory/config"))["enabled"] is True
            assert (await api.get("/api/features")).status_code == 404
            assert list((await api.json("/api/mcp/config"))["mcp_servers"]) == ["bus"]
            assert (await api.login("b@example.com", "word")).status_code == 200
            async with api.as_owner("alice", "t") as alice:
                assert (await alice.get("/api/models")).status_code == 200
    finally:
        process.terminate()
        await process.communicate()
    assert process.returncode == 0
