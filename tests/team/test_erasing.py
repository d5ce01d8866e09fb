"""Whose jobs a caller can touch, and what an operator erases and counts."""

import asyncio
import csv
import json
import os
from datetime import UTC, datetime

from tests.client.running import piped
from tests.team.asking import detach, new_word, remember, thread_of

ACTIONS = ("/status {}", "/steer {} more", "/finish {}", "/transcript {}", "/delete {}", "/continue {} @history")


async def test_another_callers_job_is_not_found_and_an_operator_searches_only_their_own(team):
    await team.host(callers=team.listed(carol={"operator": True}))
    alice, bob, carol = [await team.caller(name) for name in ("alice", "bob", "carol")]
    started = await alice.ask("/detach /key merger the merger @sleep 30")
    names = started.handle, started.details("run")[0]["job_id"], "merger"
    for other in bob, carol:
        for action in ACTIONS:
            for name in names[: 1 if "continue" in action else None]:
                assert (await other.ask(action.format(name))).code == 404, (action, name)
        assert (await other.ask("/list search=merger")).answer == "No jobs."
    assert "alice" in (await carol.ask("/list state=running since=1h")).answer
    for request in "/list search=the MERGER state=running", *(f"/status {name}" for name in names):
        assert started.handle in (text := (await alice.ask(request)).answer) and "running" in text
    assert "while it worked" not in (await alice.ask("/key merger /transcript")).answer
    await alice.ask("/stop merger")


async def test_erase_takes_one_callers_conversations_and_memory_and_leaves_the_totals(team, tmp_path):
    await team.host(callers=(callers := team.listed()))
    alice, bob, hers, his = await team.caller("alice"), await team.caller("bob"), new_word(), new_word()
    first, kept = await remember(alice, hers), await remember(bob, his)
    running = await detach(alice, "/key k @sleep 30")
    lines = [f'deerflow_url = "{team.deerflow.url}"', f'deerflow_token = "{team.deerflow.token}"']
    lines += [f'[callers.{name}]\nkey = "{caller["key"]}"' for name, caller in callers.items()]
    (config := tmp_path / "config.toml").write_text("\n".join(lines))
    owner = alice.agent.owner

    def operator(*args, **options):
        return piped(*args, "--config-file", str(config), "--owner", owner, **options)

    before = json.loads((await operator("usage", "--json")).out)
    today, spent = f"{datetime.now(UTC):%Y-%m-%d}", first.details("summary")[0]["total_usage"]["total_tokens"]
    assert [(row["day"], row["caller"]) for row in before] == [(today, "alice"), (today, "bob")]
    assert before[0]["tokens"] == spent

    unsure, unknown = await operator("erase", "alice", stdin=b"\n"), await operator("erase", "alicia", "--yes")
    assert (unsure.code, unknown.code, "alice" in unknown.err) == (1, 2, True)
    assert hers in (await alice.ask("/memory")).answer
    erased = await operator("erase", "Alice", stdin=b"y\r\n")
    assert erased.out.startswith(b"Erased 2 conversations of Alice. Their memory is erased."), erased.err
    assert [(await alice.ask(f"/status {name}")).code for name in (first.handle, running, "k")] == [404] * 3
    assert (await alice.ask("/list")).answer == "No jobs." and hers not in (await alice.ask("/memory")).answer
    assert his in (await bob.ask("/memory")).answer and (await bob.ask(f"/result {kept.handle}")).answer

    table, by_month = await asyncio.gather(operator("usage"), operator("usage", "--by", "month", "--csv"))
    rows = [[today[:7], row["caller"], str(row["tokens"])] for row in before]
    assert list(csv.reader(by_month.out.decode().splitlines())) == [["month", "caller", "tokens"], *rows]
    assert table.out.decode().split()[-2:] == ["Total", f"{sum(row['tokens'] for row in before):,}"]


async def test_under_a_login_too_jobs_are_private_erased_and_counted(team_nats, gateway, embed_host, tmp_path):
    users, secret = team_nats.users, new_word()
    callers = {name: {"key": users[name].key} for name in ("alice", "bob")}
    host = await embed_host(gateway, nats_context=users["host"].context, callers=callers)
    (config := tmp_path / "config.toml").write_text("".join(f'callers.{n}.key = "{users[n].key}"\n' for n in callers))
    flags = ["--config-file", str(config), "--owner", host.owner]
    async with users["alice"].calling() as alice, users["bob"].calling() as bob:
        hers, his = await alice.ask(secret), await bob.ask("hi")
        thread = f"/api/threads/{await thread_of(host, hers)}"
        assert [(await bob.ask(action.format(hers.handle))).code for action in ACTIONS] == [404] * len(ACTIONS)
        erased = await piped("erase", "alice", "--yes", *flags, env=os.environ | gateway.env)
        assert erased.out.startswith(b"Erased 1 conversation"), erased.err
        assert ((await alice.ask(f"/status {hers.handle}")).code, gateway.call("GET", thread).status_code) == (404, 404)
        assert (await bob.ask(f"/result {his.handle}")).answer
    spent = [heard.details("summary")[0]["total_usage"]["total_tokens"] for heard in (hers, his)]
    rows = json.loads((await piped("usage", "--json", *flags, env=os.environ | gateway.env)).out)
    assert [(row["caller"], row["tokens"]) for row in rows] == list(zip(callers, spent, strict=True))
