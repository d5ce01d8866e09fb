"""Claims about users, memory and skills that hold for the stand-in and for real Gateways alike."""

import pytest

from .conftest import OTHER_ACCOUNT
from .raw import Client, until


async def facts(api):
    return [fact["content"] for fact in (await api.json("/api/memory"))["facts"]]


async def test_an_owner_cannot_reach_anothers_thread(api, owner):
    alice, bob = await owner(api), await owner(api)
    thread = await alice.thread()
    run = await alice.run("hi", thread)
    assert (await alice.json(run.path))["status"] == "success"
    for stranger in (bob, api):
        reads = (thread, f"{thread}/state", f"{thread}/runs", run.path, f"{run.path}/join", f"{thread}/uploads/list")
        refused = [await stranger.get(path) for path in reads]
        refused += [await stranger.start(thread), await stranger.delete(thread)]
        refused += [await stranger.post(f"{run.path}/cancel"), await stranger.upload(thread, {"a": b"1"})]
        assert {response.status_code for response in refused} == {404}
        assert thread not in await stranger.search()


async def test_on_2_0_an_owner_cannot_patch_search_upload_or_download(api, owner):
    alice, works = await owner(api), api.version == "2.1"
    thread = await alice.thread(tag="a")
    assert (await alice.json(thread))["metadata"] == {"tag": "a"}
    assert (await alice.patch(thread, json={"metadata": {"b": 1}})).status_code == (200 if works else 404)
    assert (thread in await alice.search()) == works
    assert (await alice.upload(thread, {"a.txt": b"mine"})).status_code == 200
    assert ((await alice.run("@read a.txt", thread)).answer["content"] == "FILE: mine") == works
    await alice.run("@artifact", thread)
    assert ("tag" in (await alice.json(thread))["metadata"]) == works
    report = await alice.get(f"{thread}/artifacts/mnt/user-data/outputs/report.md")
    assert report.status_code == (200 if works else 404)
    assert (await alice.delete(thread)).status_code == 200
    assert (await alice.delete(thread)).status_code == (404 if works else 200)


async def test_creating_anothers_thread_takes_it_with_the_token_and_is_a_500_without(api, owner):
    alice, thread = await owner(api), await api.thread()
    await api.run("a secret", thread)
    same = {"thread_id": thread.rpartition("/")[2]}
    assert (await alice.post("/api/threads", json=same)).status_code == 200
    assert "a secret" in [message["content"] for message in await alice.messages(thread)]
    assert (await api.get(thread)).status_code == 404
    assert (await api.post("/api/threads", json=same)).status_code == 500


async def test_the_token_needs_csrf_is_no_admin_and_breaks_auth_me(api, owner):
    alice = await owner(api)
    assert (await alice.post("/api/threads", json={}, headers={"X-CSRF-Token": ""})).status_code == 403
    assert (await alice.get("/api/models", headers={"X-DeerFlow-Internal-Token": "wrong"})).status_code == 401
    assert (await alice.get("/api/mcp/config")).status_code == 403
    assert (await alice.get("/api/v1/auth/me")).status_code == 500


async def test_an_owner_named_by_email_fails_in_the_run(api, owner):
    run = await (await owner(api, "a@example.com")).run("hi")
    assert [error["name"] for error in run.data("error")] == ["ValueError"]


async def test_a_second_account_has_its_own_id_and_threads(spare):
    thread = await spare.thread()
    async with Client(spare.base_url) as other:
        await other.login(*OTHER_ACCOUNT)
        admin, user = await spare.json("/api/v1/auth/me"), await other.json("/api/v1/auth/me")
        assert (admin["system_role"], user["system_role"], admin["id"] == user["id"]) == ("admin", "user", False)
        assert (await other.get(thread)).status_code == 404
        assert (await other.put("/api/mcp/config", json={"mcp_servers": {}})).status_code == 403


async def test_memory_reaches_only_the_same_users_new_threads(spare, owner):
    alice, bob = await owner(spare), await owner(spare)
    thread = await alice.thread()
    await alice.run("@remember tea", thread)
    assert await until(lambda: facts(alice)) == ["fact:tea"]
    recalled = "MEMORY: User Context: - Work: summary:tea Facts: - [context | 0.95] fact:tea"
    assert (await alice.run("@recall")).answer["content"] == recalled
    assert (await alice.run("@recall", thread)).answer["content"] == "MEMORY: none"
    assert ((await bob.run("@recall")).answer["content"], await facts(bob)) == ("MEMORY: none", [])


async def test_a_queued_extraction_survives_deleting_the_memory_and_the_thread(spare, owner):
    alice = await owner(spare)
    thread = await alice.thread()
    await alice.run("@remember tea", thread)
    assert (await alice.delete("/api/memory")).json()["facts"] == []
    await alice.delete(thread)
    assert await until(lambda: facts(alice)) == ["fact:tea"]


async def test_facts_are_added_and_deleted(api, owner):
    alice = await owner(api)
    for content in ("one", "two"):
        added = (await alice.post("/api/memory/facts", json={"content": content})).json()["facts"]
    [one] = [fact for fact in added if fact["content"] == "one"]
    assert (one["category"], one["confidence"], one["source"]) == ("context", 0.5, "manual")
    assert [(await alice.delete(f"/api/memory/facts/{one['id']}")).status_code for _ in range(2)] == [200, 404]
    assert await facts(alice) == ["two"]
    assert (await alice.run("@recall")).answer["content"] == "MEMORY: none"  # Memory is off.
    await alice.delete("/api/memory")
    assert await facts(alice) == []


async def test_2_1_keeps_the_debounce_under_backend_config(api):
    config = await api.json("/api/memory/config")
    assert (config["injection_enabled"], config.get("mode")) == (True, {"2.0": None, "2.1": "middleware"}[api.version])
    assert {"2.0": config, "2.1": config.get("backend_config")}[api.version]["debounce_seconds"] > 0


async def test_a_listed_skill_is_activated_and_a_mistyped_one_is_a_success(api):
    listed = {skill["name"]: skill for skill in (await api.json("/api/skills"))["skills"]}
    assert listed["deep-research"]["enabled"]
    assert "activated the `deep-research` skill" in (await api.run("/deep-research @history")).answer["content"]
    run = await api.run("/deep-reserch x")
    assert run.tokens == [run.answer["content"]] == ["Skill `/deep-reserch` is not installed."]
    assert (run.answer["response_metadata"], run.answer["usage_metadata"]) == ({}, None)
    assert (await api.json(run.path))["status"] == "success"


@pytest.mark.parametrize("prompt", ["/help me", "/etc/hosts is a file", "/Deep x"])
async def test_other_prompts_with_a_slash_reach_the_model(api, prompt):
    assert (await api.run(prompt)).tokens[0] == "echo: "


async def test_the_agents_api_is_off(api):
    assert (await api.get("/api/agents")).status_code == 403
