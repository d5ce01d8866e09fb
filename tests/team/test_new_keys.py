"""A caller whose key was replaced, on a NATS that still lets the old key in. Bob's key plays Alice's new one."""

import json

from tests.client.running import piped
from tests.team.asking import new_word, remember


async def test_a_new_key_has_all_that_the_old_one_had_although_the_store_is_lost(team, tmp_path, monkeypatch):
    keys = {name: user.key for name, user in team.nats.users.items()}
    host = await team.host(owner="acme", callers={"alice": {"key": keys["alice"]}})
    old, new, carol = [await team.caller(name) for name in ("alice", "bob", "carol")]
    await remember(old, word := new_word())
    keyed = await old.ask("/key q3 Size up Acme")
    await host.stop()

    monkeypatch.setenv("COSMO_DEERFLOW_JOB_STORE", f"sqlite:///{tmp_path}/new.db")
    lines = ['owner = "acme"', f'nats_context = "{team.nats.users["host"].context}"']
    lines += [f'deerflow_url = "{team.deerflow.url}"', f'deerflow_token = "{team.deerflow.token}"']
    lines += ["[callers.alice]", f'key = "{keys["bob"]}"', f'first_key = "{keys["alice"]}"']
    (config := tmp_path / "config.toml").write_text("\n".join(lines))
    assert b"2 conversations" in (await piped("import", "--config-file", str(config))).out
    alice = {"key": keys["bob"], "first_key": keys["alice"], "daily_tokens": 1}
    await team.host(owner="acme", callers={"alice": alice, "carol": {"key": keys["carol"]}})

    assert [(await one.ask(f"/result {keyed.handle}")).code for one in (old, carol)] == [403, 404]
    assert (await new.ask("/key q3 Size up Acme")).handle == keyed.handle
    assert keyed.handle in (await new.ask("/list")).answer and word in (await new.ask("/memory")).answer
    await new.ask("Spend a token")
    assert (await new.ask("Spend more")).code == 429
    usage = json.loads((await piped("usage", "--json", "--config-file", str(config))).out)
    assert [row["caller"] for row in usage] == ["alice"]
    assert b"Erased" in (await piped("erase", keys["bob"], "--yes", "--config-file", str(config))).out
    assert (await new.ask("/list")).answer == "No jobs." and word not in (await new.ask("/memory")).answer
