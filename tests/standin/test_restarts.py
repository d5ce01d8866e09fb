"""Crashes and restarts, as they were seen on real Gateways that were killed."""

import httpx
import pytest

from .conftest import ACCOUNT, VERSIONS
from .raw import file_call, frames_of, play, run_body

LS = {"calls": [file_call("ls", path="/mnt/user-data/workspace")]}


async def begin(api, thread, prompt, node=None, **fields):
    """Starts a run and reads up to that node's update."""
    request = api.build_request("POST", f"{thread}/runs/stream", json=run_body(prompt, **fields))
    response = await api.send(request, stream=True)
    frames = frames_of(response)
    async for frame in frames:
        if node is None or (frame.event == "updates" and node in frame.data):
            return response.headers["Content-Location"], frames


@pytest.mark.parametrize(("version", "tokens", "reason"), [("2.0", 0, None), ("2.1", 105, "orphan_recovered")])
async def test_a_crash_cuts_the_stream_and_a_restart_orphans_the_run(serve, version, tokens, reason):
    gateway, api = await serve(version=version, login=ACCOUNT)
    await api.login(*ACCOUNT)
    finished, thread = await api.run("hi"), await api.thread()
    run, frames = await begin(api, thread, play(LS, LS, {"sleep": 600}), "tools", on_disconnect="cancel")
    await gateway.crash()
    with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
        [frame async for frame in frames]
    with pytest.raises(httpx.ConnectError):
        await api.get("/health")
    await gateway.restart()
    record = await api.json(run)
    assert (record["status"], record["total_tokens"], record.get("stop_reason")) == ("error", tokens, reason)
    assert await api.search(status="error") == [thread]
    for path in (run, finished.path):
        assert [(await api.get(f"{path}/join")).status_code, (await api.post(f"{path}/cancel")).status_code] == [
            409
        ] * 2
    assert (await api.run("@tokens 1", thread)).tokens == ["w0 "]


async def test_a_shutdown_marks_the_run_interrupted(serve):
    gateway, api = await serve()
    thread = await api.thread()
    run, _ = await begin(api, thread, "@sleep 600")
    await gateway.shutdown()
    await gateway.restart()
    record = await api.json(run)
    assert (record["status"], record["stop_reason"]) == ("interrupted", None)
    assert await api.search(status="interrupted") == [thread]
    assert (await api.post(f"{run}/cancel")).status_code == 409


async def test_a_crash_before_the_first_checkpoint_loses_the_prompt(serve):
    gateway, api = await serve()
    thread = await api.thread()
    gateway.stall_next_run("start")
    run, _ = await begin(api, thread, "hi")
    await gateway.restart()
    assert await api.messages(thread) == []
    assert (await api.json(run))["kwargs"]["input"]["messages"][0]["content"] == "hi"
    assert (await api.run("", thread, input=None)).answer["additional_kwargs"]["deerflow_error_fallback"]


@pytest.mark.parametrize(("version", "answer"), [("2.0", "w0 "), ("2.1", "w0 w1 ")])
async def test_2_0_answers_a_first_prompt_that_was_cancelled_early_in_place_of_the_next(serve, version, answer):
    gateway, api = await serve(version=version)
    thread = await api.thread()
    gateway.stall_next_run("input")
    run, _ = await begin(api, thread, "@tokens 1")
    await api.post(f"{run}/cancel?wait=true")
    assert (await api.run("@tokens 2", thread)).answer["content"] == answer


@pytest.mark.parametrize("version", VERSIONS)
async def test_the_in_memory_back_end_never_matches_and_forgets_on_restart(serve, version):
    gateway, api = await serve(version=version, database="memory")
    thread = await api.thread(tag="a")
    assert (await api.search(metadata={"tag": "a"}), await api.search()) == ([], [thread])
    await gateway.restart()
    assert (await api.get(thread)).status_code == 404
