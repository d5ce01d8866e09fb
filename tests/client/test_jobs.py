"""`jobs`, the local history, and what signing changes."""

import asyncio
import json
import multiprocessing.pool
import uuid

import nats
import pytest

from cosmo_deerflow import BridgeError, Client
from cosmo_deerflow.cli.terminal import history
from cosmo_deerflow.cli.terminal.history import JobEntry, JobHistory
from cosmo_deerflow.client.keys import secret_of, unsigned_key
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.settings.secret_files import KEY_SECRET, ensure_secret
from cosmo_deerflow.testing import StandInGateway
from tests.chaos.scripts import present
from tests.client.conftest import flags_of, on_gateways, play
from tests.client.running import CONTROLS, HOSTILE, on_terminal, piped
from tests.harness.processes import NatsServer
from tests.harness.signing import NatsUser, new_nkey
from tests.jobs.conftest import ENDLESS, STALLED
from tests.team.asking import eventually


async def test_an_unsigned_caller_lists_its_history_as_the_jobs_now_stand_and_stops_one(standin, embed_host):
    flags = flags_of(await embed_host(standin))
    assert (await piped("jobs", *flags)).out == b"No jobs.\n"
    for prompt in (f"hi {HOSTILE}", "@options", "@fail 401", "@tokens 600 0.1"):
        await piped("ask", *flags, "--detach", prompt, "--key", prompt[:3])
    listed = json.loads((await piped("jobs", *flags, "--json")).out)
    assert [(job["key"], job["state"]) for job in listed] == [
        ("@to", "running"),
        ("@fa", "failed"),
        ("@op", "input_required"),
        ("hi", "completed"),
    ]
    assert listed[3]["tokens"] >= 100 and listed[0]["handle"].startswith("h1_")
    assert (await piped("jobs", *flags, "--stop", listed[0]["id"])).out == b"The job is stopped.\n"
    header, row = (await piped("jobs", *flags, "--limit", "1")).out.decode().splitlines()
    assert header.split() == ["ID", "STATE", "AGE", "TOKENS", "HANDLE", "KEY", "TITLE"]
    assert row.split()[:2] == [listed[0]["id"], "cancelled"] and listed[0]["handle"] in row
    async with on_terminal("jobs", *flags) as terminal:
        assert await terminal.ended() == 0
    assert all(job["handle"] in terminal.screen for job in listed) and not CONTROLS.findall(terminal.text)


@on_gateways
async def test_a_job_is_steered_found_shown_exported_and_deleted_in_the_terminal(gateway, embed_host, tmp_path, state):
    flags = flags_of(await embed_host(gateway))
    await piped("ask", *flags, "other")
    await piped("ask", *flags, "--detach", "--key", "k", "merger " + play(*present("a.md", "A"), STALLED))

    async def has_presented():
        return b"File: a.md" in (await piped("jobs", "show", "k", *flags)).out

    await eventually(has_presented)
    assert (await piped("ask", *flags, "--key", "k", f"/steer only {HOSTILE}")).code == 0
    assert (await piped("ask", *flags, "--last", cwd=state)).out.strip() == b"The report."
    late = await piped("ask", *flags, "--last", "/finish")
    assert (late.code, "has ended" in late.err) == (1, True)
    [found] = json.loads((await piped("jobs", *flags, "--json", "--search", "MERGER", "--state", "completed")).out)
    shown = json.loads((await piped("jobs", *flags, "show", found["id"], "--json")).out)
    assert shown["key"] == "k" and b"k" in (await piped("jobs", "show", "k", *flags)).out.split()
    assert (shown["handle"], shown["tool_calls"][-1]["name"]) == (found["handle"], "present_files")
    exported = await piped("jobs", "export", found["handle"], "--out-dir", str(tmp_path), *flags)
    assert exported.out == (tmp_path / "conversation.md").read_bytes() and (tmp_path / "a.md").read_text() == "A"
    async with on_terminal("ask", *flags, "--last", "/transcript") as terminal:
        assert await terminal.ended() == 0
    assert "END" in terminal.text and not CONTROLS.findall(terminal.text)
    assert b"erased" in (await piped("jobs", "delete", "k", *flags)).out
    assert b"merger" not in (state / "history.jsonl").read_bytes()
    assert len(json.loads((await piped("jobs", *flags, "--json")).out)) == 1
    for bad in ["show", "k"], ["delete", "h1_x"], ["--since", "soon"]:
        ran = await piped("jobs", *bad, *flags)
        assert ran.code and not ran.out


async def test_ask_says_that_a_report_is_early(standin, embed_host):
    ask = ["ask", *flags_of(await embed_host(standin)), "--budget", "700", "--wrap-up", ENDLESS]
    plain, records = await asyncio.gather(piped(*ask), piped(*ask, "--json"))
    assert (plain.code, plain.out.strip(), "stop_reason: budget" in plain.err) == (0, b"The report.", True)
    assert records.records[-1]["stop_reason"] == "budget"


async def test_an_operator_sees_and_stops_anyone_s_job_and_others_only_their_own(standin, embed_host, signing_nats):
    users = signing_nats.users
    callers = {name: {"key": users[name].key, "operator": name == "carol"} for name in ("alice", "bob", "carol")}
    host = await embed_host(standin, nats_url=signing_nats.url, callers=callers)

    def run(name, command, *args):
        return piped(command, "--nats-context", users[name].context, "--owner", host.owner, *args)

    await run("alice", "ask", "--detach", "--key", "secret plan", "@tokens 600 0.1")
    listings = await asyncio.gather(*(run(name, "jobs", "--json") for name in callers))
    [own], none, [seen] = (json.loads(listing.out) for listing in listings)
    assert (own["key"], own["state"], none) == ("secret plan", "running", [])
    assert (seen["id"], seen["caller"], seen["key"], seen["handle"]) == (own["id"], "alice", None, None)
    assert (await run("bob", "jobs", "--stop", own["id"])).code == 1
    assert (await run("carol", "jobs", "--stop", own["id"])).out == b"The job is stopped.\n"
    assert b"alice   cancelled" in (await run("carol", "jobs")).out


async def test_a_handle_and_a_key_from_before_signing_still_work_after_it(standin, embed_host, signing_nats, connect):
    host = await embed_host(standin, nats_url=signing_nats.url)
    unsigned, signed = await connect(host), await connect(host, nats_context=signing_nats.users["alice"].context)
    before = await unsigned.run("hi", key="q3/acme")
    for job in (signed.job(before.handle), signed.job(key="q3/acme"), signed.prepare("hi", key="q3/acme")):
        assert (await job.result()).handle == before.handle
    after = await signed.run("hi", key="q4/acme")
    assert [job.key for job in await signed.jobs()] == ["q4/acme"] and len(standin.runs) == 2
    with pytest.raises(BridgeError, match="No such"):
        await unsigned.job(after.handle).result()


async def test_a_caller_reads_and_erases_its_own_memory(embed_host, signing_nats, connect):
    options = {"memory": True, "memory_debounce_s": 0, "internal_token": "t", "login": ("a@b.example", "pw")}
    async with StandInGateway(**options) as gateway:
        host = await embed_host(gateway, nats_url=signing_nats.url, deerflow_token="t")
        alice, bob = [await connect(host, nats_context=signing_nats.users[name].context) for name in ("alice", "bob")]
        await alice.run("@remember pears")
        while "pears" not in str(await alice.memory()):
            await asyncio.sleep(0.05)
        assert "pears" not in str(await bob.memory())
        await alice.forget()
        assert "pears" not in str(await alice.memory())
        await host.stop()


@pytest.mark.parametrize("must_sign", [False, True])
async def test_a_caller_that_may_listen_only_under_its_inbox_prefix_is_served(standin, embed_host, must_sign):
    seed, key = new_nkey()
    user = f'{{nkey: {key}, permissions: {{subscribe: ["_alice.>"]}}}}'
    with NatsServer(config=f"authorization {{ users = [{user}, {{user: host, password: pw}}] }}") as server:
        url = server.url.replace("//", "//host:pw@")
        host = await embed_host(standin, nats_url=url, allowed_senders=[key] if must_sign else None)
        context = NatsUser.saved("alice", seed, key, server.url, inbox_prefix="_alice").context
        async with await nats.connect(url) as spy, Client.connect(nats_context=context, owner=host.owner) as client:
            overheard = await spy.subscribe("_INBOX.>")
            await spy.flush()
            assert "hi" in (await client.run("hi")).text
            await spy.flush()
            assert overheard.pending_msgs == 0
        await host.stop()


def test_all_who_race_to_make_the_secret_get_one_and_it_opens_as_an_editor_saves_it(state):
    (path := state / "key-secret").unlink()
    with multiprocessing.pool.ThreadPool(8) as pool:
        [secret] = set(pool.map(ensure_secret, [KEY_SECRET] * 8))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().upper().replace(b"\n", b"\r\n\r\n"))
    assert ensure_secret(KEY_SECRET) == secret
    path.write_text("")
    with pytest.raises(BridgeError, match="is damaged"):
        ensure_secret(KEY_SECRET)


def test_the_derivation_of_a_key_never_changes(state):
    (state / "key-secret").write_text(text := "v1:" + "00" * 32)
    for settings in Settings(), Settings(key_secret=text):
        assert unsigned_key("q3/acme", secret_of(settings)) == "d35d9cba-6345-4885-b74c-07e5ff9114c7"


async def test_a_fresh_container_refuses_a_text_key_until_it_is_given_the_secret(standin, embed_host, connect, state):
    host, shown = await embed_host(standin), (await piped("secret", "--show")).out.decode()
    first = await (await connect(host)).run("hi", key="q3/acme")
    (state / "key-secret").unlink()
    with pytest.raises(BridgeError, match="Run `cosmo-deerflow secret` once") as refusal:
        await (await connect(host)).run("hi", key="q3/acme")
    assert refusal.value.code == "BAD_SETTING" and not (state / "key-secret").exists()
    again = await (await connect(host, key_secret=shown)).run("hi", key="q3/acme")
    assert (again.handle, len(standin.runs)) == (first.handle, 1)
    await (await connect(host)).run("hi", key=str(uuid.uuid4()))
    assert (await piped("secret")).out.decode() == f"{state / 'key-secret'}\n"
    assert (await (await connect(host)).run("hi", key="q3/acme")).handle != first.handle


LINE = (
    b'{"version":1,"agent":"df.acme.default","id":"j1","handle":"h1","state":"input_required","tokens":5,'
    b'"created_at":"2026-01-15T09:30:00Z","updated_at":"2026-01-15T09:31:00Z","question":{"question":"Which?"}}'
)


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (LINE, ""),
        (b"\xef\xbb\xbf\r\n" + LINE + b"\r\n\r\n", ""),
        (LINE + b"\n" + LINE[:50], "line 2 is damaged"),
        (LINE.replace(b'"version":1', b'"version":2') + b"\n" + LINE + b"\n", "line 1 is damaged"),
    ],
)
def test_a_history_of_version_1_opens_however_it_was_saved_and_names_a_bad_line(data, warning, state, caplog):
    (state / "history.jsonl").write_bytes(data)
    jobs = JobHistory("df.acme.default")
    jobs.save(JobEntry(agent="df.acme.default", id="j2", handle="h2"))
    jobs.save(JobEntry(agent="df.other.default", id="j3", handle="h3"))
    assert {job.handle: job.question and job.question.question for job in jobs.jobs()} == {"h2": None, "h1": "Which?"}
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_the_history_stays_within_its_size_and_keeps_the_latest(state, monkeypatch, caplog):
    monkeypatch.setattr(history, "MAX_BYTES", 2000)
    jobs = JobHistory("a")
    for number in range(100):
        jobs.save(JobEntry(agent="a", id=str(number), handle="h"))
    assert [job.id for job in jobs.jobs()][:3] == ["99", "98", "97"] and not caplog.text
    assert (state / "history.jsonl").stat().st_size < 2300
