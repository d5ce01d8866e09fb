"""The operator's recipes in docs/team.md and docs/upkeep.md, typed as they stand."""

import asyncio
import json
import stat
from datetime import date

import nats
import pytest

from cosmo_deerflow.errors import LoginFailed, NotFound
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import until
from tests.harness.gateways import LOGIN, TOKEN, GatewayAt
from tests.team.asking import eventually, new_word
from tests.team.machine import Machine, blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
PEOPLE = ("alice", "bob", "carol", "dave", "erin")
ENDLESS = "@tokens 6000 0.1"


@pytest.fixture
async def machine(tmp_path, nats_210, deerflow):
    with Machine(tmp_path, nats_210, deerflow) as machine:
        await machine.set_up(PEOPLE)
        yield machine


async def ask(machine, person, prompt):
    return await machine.type(f"cosmo-deerflow ask --nats-context team '{prompt}'", person)


async def connection_of(machine, person):
    seed_file = machine.root / "home" / person / "team.nk"
    return await nats.connect(machine.nats_url, nkeys_seed=str(seed_file), allow_reconnect=False)


async def remember(machine, person):
    await ask(machine, person, f"@remember {(word := new_word())}")

    async def is_stored():
        return word in await ask(machine, person, "/memory")

    await eventually(is_stored)
    return word


async def test_five_people_are_set_up_and_one_is_added_one_removed_and_one_given_a_new_key(machine):
    assert "batteries" in await machine.type(blocks("team.md", "Call it")[0], "erin")
    secrets = [machine.config, *machine.root.glob("etc/*/*.nk"), *machine.root.glob("home/*/*.nk")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in secrets] == [0o600] * 7

    machine.variables["FRANK_KEY"] = await machine.new_key("frank")
    with pytest.raises(LoginFailed, match=machine.variables["FRANK_KEY"]):
        await machine.client("frank").jobs()
    machine.config.write_text(machine.config.read_text().replace("[callers.bob]\n", "[callers.bob]\nmax_runs = 1\n"))
    async with machine.client("carol") as carol:  # her reply is under way during the reload and the restart
        reply = asyncio.create_task(carol.run("@tokens 40 0.1"))
        await eventually(carol.jobs)
        await machine.follow("Add a person")
        assert len((await reply).text.split()) == 40
    assert "Hello" in await ask(machine, "frank", "Hello")

    async with machine.client("bob") as bob:
        await bob.start(ENDLESS)
        await bob.start("This waits")
    bobs = await connection_of(machine, "bob")
    machine.config.write_text(
        machine.config.read_text().replace("[callers.dave]\n", "[callers.dave]\noperator = true\n")
    )
    erase = (await machine.follow("Remove a person")).splitlines()[-1].partition(": ")[2]
    await until(lambda: not bobs.is_connected)
    async with machine.client("dave") as operator:
        [cancelled] = await eventually(lambda: operator.jobs(state="cancelled"))
        assert (cancelled.caller, cancelled.tokens) == (machine.variables["BOB_KEY"], 0)
    assert "Erased 2 conversations" in await machine.type(f"{erase} --yes")

    word, prompt = await remember(machine, "alice"), new_word()
    async with machine.client("alice") as alice:
        first, listed = await alice.run(prompt, key="q3/acme"), await alice.jobs()
    spent = await machine.type("cosmo-deerflow usage --json")
    machine.variables["NEW_KEY"] = await machine.new_key("alice", "new.nk")
    thiefs = await connection_of(machine, "alice")
    await machine.follow("Replace a lost key")
    await until(lambda: not thiefs.is_connected)
    with pytest.raises(LoginFailed):
        await machine.client("alice").jobs()
    async with machine.client("alice", "new.nk") as alice, machine.client("carol") as carol:
        assert await alice.jobs() == listed
        assert (await alice.run(prompt, key="q3/acme")).handle == first.handle
        assert await machine.type("cosmo-deerflow usage --json") == spent
        assert prompt in (await alice.run("@history", conversation=first.conversation)).text
        with pytest.raises(NotFound):
            await carol.job(first.handle).result()
    assert word in await ask(machine, "alice", "/memory") and word not in await ask(machine, "carol", "/memory")
    assert json.loads(await machine.type("cosmo-deerflow doctor"))["checks"]["nats_accounts"]


async def test_a_store_is_backed_up_restored_and_moved_and_no_key_pays_again(machine, deerflow, shared_postgres):
    before, since = new_word(), new_word()
    async with machine.client("alice") as alice:
        results = {before: await alice.run(before, key=before)}
        assert "with 1 jobs" in await machine.follow("Back up")
        results[since] = await alice.run(since, key=since)
    calls = [await asyncio.to_thread(deerflow.model_calls, word) for word in results]

    async def has_both_jobs():
        async with machine.client("alice") as alice:
            for word, result in results.items():
                again = await alice.run(word, key=word)
                assert (again.handle, again.text) == (result.handle, result.text)
            assert len(await alice.jobs()) == 2
        return [await asyncio.to_thread(deerflow.model_calls, word) for word in results] == calls

    machine.set("job_store", postgres := shared_postgres.new_database())
    assert "with 2 jobs" in await machine.follow("Move to PostgreSQL")
    assert await has_both_jobs()

    machine.set("job_store", machine.local("sqlite:////var/lib/cosmo-deerflow/back.db"))
    assert "with 2 jobs" in await machine.follow("Move to PostgreSQL", ("/var/lib/cosmo-deerflow/team.db", postgres))
    assert await has_both_jobs()

    for name, changes in ("imported", []), ("not-imported", [("cosmo-deerflow import\n", "")]):
        machine.set("job_store", machine.local(f"sqlite:////var/lib/cosmo-deerflow/{name}.db"))
        assert "with 1 jobs" in await machine.follow("Restore", ("2027-01-31", f"{date.today()}"), *changes)
        assert await has_both_jobs()


async def test_after_a_new_token_memory_is_kept_and_a_cut_job_goes_on(tmp_path, nats_210):
    async with StandInGateway(login=LOGIN, internal_token=TOKEN, memory=True, progress_s=0) as standin:
        with Machine(tmp_path, nats_210, GatewayAt(standin.url, LOGIN, token=TOKEN)) as machine:
            await machine.set_up(PEOPLE)
            word = await remember(machine, "alice")
            async with machine.client("alice") as alice:
                job = await alice.start("@tokens 40 0.1", key="cut")
            stop, start = blocks("upkeep.md", "Rotate the token")[0].split("# Restart DeerFlow here.")
            machine.set("deerflow_token", new := "a-new-token")
            await machine.type(stop)
            standin.internal_token = new
            await standin.restart()
            await machine.type(start)
            async with machine.client("alice") as alice:
                assert len((await alice.job(job.handle).result()).text.split()) == 40
            assert word in await ask(machine, "alice", "/memory")
            assert new not in machine.services["cosmo-deerflow"].log
