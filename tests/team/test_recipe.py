"""docs/team.md, and what its NATS accounts keep apart."""

import ast
import asyncio
import json
import re
import signal
from contextlib import asynccontextmanager

import nats
import pytest

from cosmo_deerflow import Client
from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.errors import NotFound
from tests.harness.callers import attached, until
from tests.harness.processes import ROOT
from tests.team.asking import detach, eventually

PAGE = (ROOT / "docs/team.md").read_text()
SECRET = "Alice's own words"
QUEUE = {"object_store": "uploads", "job_queue": "DEERFLOW_JOBS", "max_runs": 1}
on_both_configs = pytest.mark.parametrize("team_nats", ["written", "by hand"], indirect=True)


@asynccontextmanager
async def listening(user):
    """That user's connection, and all that it can hear but heartbeats."""
    heard = []

    async def note(message):
        if not message.subject.startswith("agents.hb."):
            heard.append(f"{message.subject} {message.data!r}")

    nc = await nats.connect(user.url, nkeys_seed_str=user.seed_file.read_text())
    try:
        await nc.subscribe(">", cb=note)
        await nc.subscribe("agents.prompt.>", queue="agents" if user.context.startswith("bob") else "", cb=note)
        await nc.flush()
        yield nc, heard
        await nc.flush()
    finally:
        await nc.close()


@on_both_configs
async def test_no_caller_hears_a_stock_callers_prompts_replies_files_or_answers(team):
    await team.host(callers=team.listed())
    alice = await team.caller("alice")
    async with listening(team.nats.users["bob"]) as (_, heard), listening(team.nats.users["host"]) as (_, passed):
        assert SECRET in (await alice.ask("@ask", replies=[SECRET])).answer
        assert SECRET in (await alice.ask("@read f.txt", attachments=attached(("f.txt", SECRET.encode())))).answer
    assert heard == [] and "own words" in "".join(passed)  # the same listener does hear, in the hosts' account


@on_both_configs
async def test_no_caller_hears_our_clients_replies_uploads_or_queued_jobs(team, tmp_path):
    await team.host(callers=team.listed(), **QUEUE)
    (large := tmp_path / "large.txt").write_text(f"{SECRET}\n" * 100_000)
    users = team.nats.users
    async with (
        listening(users["bob"]) as (_, heard),
        Client.connect(nats_context=users["alice"].context) as alice,
        Client.connect(nats_context=users["carol"].context) as carol,
    ):
        assert SECRET in (await alice.run("@ask", on_question=lambda _: SECRET)).text
        assert "large.txt" in (await alice.run("Look", files=[large])).text
        running, queued = await alice.start("@tokens 600 0.1"), await alice.start(SECRET)
        assert sorted(job.state for job in await alice.jobs()) == ["completed", "completed", "queued", "running"]
        assert await carol.jobs() == []
        with pytest.raises(NotFound):
            await carol.job(queued.handle).result()
        await running.stop()
        assert [SECRET in (await job.result()).text async for job in alice.as_completed([queued])] == [True]
    assert heard == []


@on_both_configs
async def test_a_caller_can_put_an_object_but_nobody_can_read_the_bucket_or_the_events(team, tmp_path):
    await team.host(callers=team.listed(), **QUEUE)
    alice, bob = await team.caller("alice"), await team.caller("bob")
    (file := tmp_path / "f.txt").write_text(SECRET)
    with file.open("rb") as content:
        name = await Bucket("uploads", lambda: asyncio.sleep(0, alice.nc)).put(content)
    running, _ = await detach(alice, "@tokens 600 0.1"), await detach(alice, "queued")
    async with listening(team.nats.users["host"]) as (host, _):
        for stream in ("OBJ_uploads", "DEERFLOW_JOBS_EVENTS"):
            async with asyncio.timeout(10):
                while not (await host.jetstream().stream_info(stream)).state.messages:
                    await asyncio.sleep(0.02)
            for api in ("STREAM.INFO", "STREAM.MSG.GET", "DIRECT.GET", "CONSUMER.CREATE"):
                assert await is_refused(bob.nc, f"$JS.API.{api}.{stream}", {"seq": 1})
    assert await is_refused(bob.nc, "$JS.API.STREAM.NAMES", {})
    await alice.ask(f"/stop {running}")
    assert SECRET in (await alice.ask("@read f.txt", objects=[{"filename": "f.txt", "object": name}])).answer


async def is_refused(nc, subject, body):
    try:
        reply = await nc.request(subject, json.dumps(body).encode())
    except nats.errors.NoRespondersError:
        return True
    return json.loads(reply.data)["error"]["description"] == "JetStream not enabled for account"


def samples(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


async def test_the_pages_signing_samples_work_as_written(team, capsys):
    users, signing = team.nats.users, samples("python")
    host = await team.host(owner="acme", callers=team.listed())
    for code in signing:
        code = code.replace('"team"', repr(users["alice"].context))
        await eval(compile(code, "sample", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
        assert "echo: " in capsys.readouterr().out
    await until(lambda: len(re.findall("caller=alice .*outcome=answer", host.log)) == len(signing) == 2)


async def test_a_stock_callers_reply_goes_on_through_a_reload(team):
    await team.host(callers=team.listed())
    alice, lister = await team.caller("alice"), await team.caller("alice")

    async def is_running():
        return "running" in (await lister.ask("/list")).answer

    reply = asyncio.create_task(alice.ask("@tokens 15 0.1"))
    await eventually(is_running)
    team.nats.child.process.send_signal(signal.SIGHUP)
    assert len((await asyncio.wait_for(reply, 20)).answer.split()) == 15
    assert "Reloaded server configuration" in team.nats.child.log


@pytest.mark.parametrize("team_nats", ["by hand"], indirect=True)
async def test_a_person_who_is_removed_from_the_config_is_out_after_a_reload(team_nats):
    assert not re.search(r"nats-server [^`\n]*(-sd|-js)", PAGE)
    async with listening(team_nats.users["alice"]):
        bob = team_nats.users["bob"]
        nc = await nats.connect(bob.url, nkeys_seed_str=bob.seed_file.read_text(), allow_reconnect=False)
        team_nats.config_file.write_text(re.sub(r"(?m)^  BOB: .*$", "", team_nats.config_file.read_text()))
        team_nats.child.process.send_signal(signal.SIGHUP)
        await until(lambda: not nc.is_connected)
