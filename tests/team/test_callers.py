"""Named callers: their limits, their turns, and operators."""

import asyncio

import httpx

from tests.harness.callers import until, words
from tests.harness.processes import cli, free_port
from tests.team.asking import detach, eventually

LONG = "@tokens 600 0.1"


async def test_an_unlisted_sender_is_told_their_key_and_what_to_ask_for(team):
    await team.host(callers={"alice": team.listed()["alice"]}, allowed_senders=[team.nats.users["bob"].key])
    heard = [await (await team.caller(name)).ask("@tokens 1") for name in ("alice", "bob", "carol")]
    assert [each.code for each in heard] == [None, None, 403]
    assert team.nats.users["carol"].key in heard[2].error and "[callers.NAME]" in heard[2].error


async def test_a_list_that_comes_and_goes_loses_no_handle(team):
    host = await team.host()
    made = await (await team.caller("alice")).ask("@tokens 2")
    for callers in (team.listed(), None):
        await host.stop()
        host = await team.host(callers=callers)
        assert (await (await team.caller("alice")).ask(f"/result {made.handle}")).answer == words(2)


async def test_max_runs_holds_on_the_next_host_and_for_that_caller_alone(team):
    callers = team.listed(alice={"max_runs": 2})
    first = await team.host(callers=callers)
    alice, bob = await team.caller("alice"), await team.caller("bob")
    handles = [await detach(alice, LONG), await detach(alice, LONG)]
    await first.stop()
    await team.host(callers=callers)
    heard, listening = alice.begin("@tokens 1")
    await until(lambda: "queued" in heard.statuses)
    assert (await bob.ask("@tokens 1")).answer == words(1) and not heard.details("run")
    for handle in handles:
        assert (await alice.ask(f"/stop {handle}")).answer
    assert (await listening).answer == words(1)


async def test_a_burst_through_two_replicas_keeps_to_max_runs(team):
    for _ in range(2):
        await team.host(callers=team.listed(alice={"max_runs": 2}))
    alice = await team.caller("alice")
    burst = [alice.begin("@tokens 3 0.3") for _ in range(8)]
    most = 0
    while not all(task.done() for _, task in burst):
        most = max(most, sum(0 < len(heard.text) < len(words(3)) for heard, _ in burst))
        await asyncio.sleep(0.02)
    assert [heard.answer for heard, _ in burst] == [words(3)] * 8 and 1 <= most <= 2


async def test_daily_tokens_hold_on_the_next_host_and_for_that_caller_alone(team):
    callers = team.listed(alice={"daily_tokens": 150})
    first = await team.host(callers=callers)
    alice, bob = await team.caller("alice"), await team.caller("bob")
    assert (await alice.ask("@tokens 1")).answer == words(1)
    await alice.ask("@tokens 1")  # each call of the model costs 100
    await first.stop()
    await team.host(callers=callers)
    refused = await alice.ask("@tokens 1")
    assert refused.code == 429 and refused.details("error")[0]["code"] == "BUDGET_EXCEEDED"
    assert "daily_tokens" in refused.error and team.nats.users["alice"].key in refused.error
    assert (await bob.ask("@tokens 1")).answer == words(1)


async def test_behind_one_callers_1000_prompts_another_gets_the_next_slot(team):
    await team.host(max_runs=1, max_queue=1000)
    alice, bob = await team.caller("alice", signed=False), await team.caller("bob")
    blocking = await detach(alice, LONG)
    flood = [alice.begin(LONG) for _ in range(1000)]
    await until(lambda: all("queued" in heard.statuses for heard, _ in flood))
    heard, listening = bob.begin("@tokens 1")
    await until(lambda: "queued" in heard.statuses or listening.done())
    assert (await alice.ask(f"/stop {blocking}")).answer
    assert (await asyncio.wait_for(listening, 30)).answer == words(1)
    assert sum(bool(heard.details("run")) for heard, _ in flood) <= 1
    for _, task in flood:
        task.cancel()


async def test_an_operator_sees_all_jobs_without_their_text_and_stops_any(team):
    host = await team.host(callers=team.listed(carol={"operator": True}), metrics_port=(port := free_port()))
    alice, bob, carol = [await team.caller(name) for name in ("alice", "bob", "carol")]
    done = await bob.ask("/key bobs-key private words")
    running = await alice.ask(f"/detach private words {LONG}")
    job = running.details("run")[0]["job_id"]

    async def listed():
        lines = (await carol.ask("/list")).answer.splitlines()
        return len(lines) == 2 and "completed" in "".join(lines) and lines

    hers, his = sorted(await eventually(listed), key=lambda line: "bob" in line)
    assert all(part in hers for part in (job, "running", "alice")) and " 0 tokens" not in his
    assert not any(text in hers + his for text in ("private", "bobs-key", done.handle, done.conversation, "h1_"))
    assert job not in (await bob.ask("/list")).answer and (await bob.ask(f"/stop {job}")).code == 404
    assert (await carol.ask(f"/result {done.handle}")).code == (await carol.ask(f"/result {job}")).code == 404
    stopped = await carol.ask(f"/stop {job}")
    assert "stopped" in stopped.answer and running.answer not in str(stopped)
    assert (await alice.ask(f"/result {running.answer}")).details("error")[0]["code"] == "RUN_CANCELLED"
    await host.wait_for(r"caller=bob .*outcome=answer")
    async with httpx.AsyncClient() as http:
        figures = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
    assert 'cosmo_deerflow_caller_runs_total{caller="bob",outcome="answer"} 1.0' in figures


async def test_the_jobs_command_shows_a_caller_their_jobs_and_an_operator_everyones(team):
    await team.host(callers=team.listed(carol={"operator": True}))
    for name in ("alice", "bob"):
        assert (await (await team.caller(name)).ask(f"words of {name}")).answer

    async def jobs(name):
        shown = await asyncio.to_thread(cli, "jobs", "--json", "--nats-context", team.nats.users[name].context)
        assert shown.returncode == 0, shown.stderr
        return shown.stdout

    hers, all_jobs = await asyncio.gather(jobs("alice"), jobs("carol"))
    assert "h1_" in hers and "bob" not in hers
    assert '"alice"' in all_jobs and '"bob"' in all_jobs and "h1_" not in all_jobs and "words" not in all_jobs
