"""With DeerFlow's token, each caller is a DeerFlow user of their own."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from cosmonapse import Dendrite, MemorySynapse, connect_synapse

from cosmo_deerflow import Client, DeerFlowAxon
from cosmo_deerflow.deerflow import namespace_scope
from cosmo_deerflow.errors import KeyConflict, NotFound
from cosmo_deerflow.model.ids import locator_of, tag_of_user
from tests.harness.callers import attached, code_of, dispatch, orchestrating
from tests.team.asking import detach, eventually, new_word, remember, thread_of


async def test_what_one_caller_tells_deerflow_comes_back_to_them_alone(team):
    await team.host()
    alice, bob, unsigned = await team.caller("alice"), await team.caller("bob"), await team.caller("alice", False)
    await remember(alice, word := new_word())
    recalled = await asyncio.gather(*(caller.ask("@recall") for caller in (alice, bob, unsigned)))
    assert [word in heard.answer for heard in recalled] == [True, False, False]


async def test_each_unsigned_conversation_has_its_own_memory(team):
    await team.host()
    unsigned = await team.caller("alice", signed=False)
    first = await remember(unsigned, word := new_word())
    second = await unsigned.ask("@recall")
    assert word not in second.answer + (await unsigned.ask(f"/continue {second.conversation} /memory")).answer
    assert [(await unsigned.ask(command)).code for command in ("/memory", "/forget", "/list")] == [403] * 3
    assert (await unsigned.ask(f"/continue {first.conversation} /forget")).answer
    assert word not in (await unsigned.ask(f"/continue {first.conversation} /memory")).answer


@pytest.fixture
async def workflow(deerflow, embed_host):
    """Starts a Neuron with the token, and gives a Client of its namespace."""
    async with AsyncExitStack() as stack:

        async def start(namespace, **settings):
            start.host = host = await embed_host(
                deerflow, synadia=False, namespace=namespace, deerflow_token=deerflow.token, **settings
            )
            return Client.on(await stack.enter_async_context(orchestrating(host.nats_url, namespace)))

        yield start


async def told(client, **options):
    """A word that DeerFlow has stored, and the result of telling it."""
    result = await client.run(f"@remember {(word := new_word())}", **options)

    async def is_stored():
        return word in str(await client.memory(conversation=result.conversation, user=options.get("user")))

    await eventually(is_stored)
    return word, result


@pytest.mark.parametrize("is_keyed", [False, True])
async def test_a_tasks_memory_is_its_conversations_or_that_of_the_user_that_it_names(workflow, is_keyed):
    client, elsewhere = await workflow(new_word()), await workflow(new_word())

    def key():
        return new_word() if is_keyed else None

    async def recalled(by=client, **options):
        return (await by.run("@recall", key=key(), **options)).text

    (alone, _), (hers, result) = await asyncio.gather(told(client, key=key()), told(client, user="Alice", key=key()))
    texts = await asyncio.gather(
        recalled(user="Alice"), recalled(user="Bob"), recalled(), recalled(elsewhere, user="Alice")
    )
    assert [(alone in text, hers in text) for text in texts] == [(False, True), *[(False, False)] * 3]
    assert (await client.job(result.handle).result()).text == result.text
    assert hers in (await client.run("@history", conversation=result.conversation)).text
    with pytest.raises(NotFound):
        await client.run("@history", conversation=result.conversation, user="Bob")
    await client.forget(user="Alice")
    assert hers not in str(await client.memory(user="Alice"))


async def test_two_users_conversations_of_one_name_are_two(workflow):
    client = await workflow(new_word())
    await client.run("I am Alice", conversation="chat", user="Alice")
    said = [(await client.run("@history", conversation="chat", user=user)).text for user in ("Alice", "Bob", None)]
    assert ["I am Alice" in text for text in said] == [True, False, False]


async def test_with_shared_memory_a_namespace_has_one_and_all_of_it_stays_reachable_without(workflow, tmp_path):
    shared = await workflow(namespace := new_word(), shared_memory=True)
    word, _ = await told(shared, conversation="notes")
    first, hers = await shared.run("@recall", key="k"), await shared.run("@recall", key="hers", user="Alice")
    assert word in first.text and word not in hers.text
    await workflow.host.stop()
    apart = await workflow(namespace, job_store=f"sqlite:///{tmp_path}/empty.db")
    assert (await apart.run("@recall", key="k")).handle == first.handle
    assert (await apart.run("@recall", key="hers", user="Alice")).handle == hers.handle
    with pytest.raises(KeyConflict, match="user"):
        await apart.run("@recall", key="hers", user="Bob")
    assert word in (await apart.run("@history", conversation="notes")).text and word in str(await apart.memory())
    assert word not in (await apart.run("@recall")).text


async def test_a_user_is_refused_where_it_would_not_have_a_memory_of_its_own(deerflow, embed_host):
    host = await embed_host(deerflow, namespace=new_word(), shared_memory=True)
    async with host.orchestrator() as orchestrator, host.caller() as caller:
        refusal = await dispatch(orchestrator, prompt="hi", user="Alice")
        assert code_of(refusal) == "FORBIDDEN" and "deerflow_token" in refusal.payload["message"]
        assert (await caller.ask("x", cosmo_input={"prompt": "hi", "user": "Alice"})).code == 400


async def test_an_axon_shares_its_logins_memory_only_within_its_process(deerflow, shared_nats):
    async def reply(synapse, **settings):
        dendrite = Dendrite(synapse=synapse, namespace=new_word())
        dendrite.attach_axon(DeerFlowAxon(**deerflow.settings | settings))
        async with dendrite:
            signal = await dispatch(dendrite, prompt="hi")
        await synapse.close()
        return signal.payload.get("code")

    assert await reply(MemorySynapse()) is None
    for settings, code in ({}, "FORBIDDEN"), ({"scope": "a"}, "FORBIDDEN"), ({"shared_memory": True}, None):
        assert await reply(await connect_synapse(shared_nats.url), **settings) == code


async def test_forget_spares_what_is_learnt_after_it_although_a_chat_is_pinned(workflow, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.jobs.scheduler.TICK_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.jobs.chores.ERASE_AGAIN_S", (0, 3))
    client = await workflow(namespace := new_word())
    await client.run("hi", user="Alice")
    accounts, service = workflow.host.host.runtime.accounts, workflow.host.host._services[0]
    gateway = accounts.client(accounts.named_user(namespace_scope(namespace, "deerflow"), tag_of_user("Alice")))
    await gateway.annotate((await gateway.search({}))[0].thread_id, {"deerflow_pinned": True})
    await client.forget(user="Alice")
    await asyncio.sleep((await gateway.memory_config()).debounce_s + 0.5)  # past the erasure that is always made
    word, _ = await told(client, user="Alice")

    async def has_no_chore():
        return not await service.store.select("SELECT 1 FROM cosmo_chores WHERE scope = $1 AND realm IN ($2, $3)")

    assert await eventually(has_no_chore) and word in str(await client.memory(user="Alice"))


async def test_a_named_session_keeps_its_thread_when_the_token_is_added(team):
    login = team.deerflow.settings | {"session": new_word()}
    before = await team.host(**login, deerflow_token=None)
    await (await team.caller("alice")).ask("I am Alice")
    await before.stop()
    await team.host(**login)
    bob = await team.caller("bob")
    assert "I am Alice" in (await bob.ask("@history")).answer
    assert [(await bob.ask(command)).code for command in ("/memory", "/forget")] == [403, 403]


async def test_questions_files_and_jobs_pass_from_one_replica_to_the_next(team):
    first = await team.host(query_timeout_s=0.1)
    alice, bob = await team.caller("alice"), await team.caller("bob")
    asked, made, read, running = await asyncio.gather(
        alice.ask("@options"),
        alice.ask("@artifact 1"),
        alice.ask("@read f.txt", attachments=attached(("f.txt", b"only for Alice"))),
        detach(alice, "@tokens 600 0.1"),
    )
    assert asked.questions and "only for Alice" in read.answer
    await team.host()
    await first.stop()
    for text in (f"/result {asked.handle}", f"/file {made.handle} 0 report.md", f"/stop {running}"):
        assert (await bob.ask(text)).code == 404
    assert (await bob.ask(f"/continue {read.conversation} @read f.txt")).code == 404
    assert "SQLite" in (await alice.ask(f"/result {asked.handle}", replies=["2"])).answer
    assert (await alice.ask(f"/file {made.handle} 0 report.md")).files == made.files != {}
    assert "stopped" in (await alice.ask(f"/stop {running}")).answer


async def test_another_replica_keeps_the_deadline_of_a_callers_run(team):
    first = await team.host(run_timeout_s=3)
    alice = await team.caller("alice")
    handle = await detach(alice, "@tokens 600 0.1")
    await first.stop()
    second = await team.host()
    await second.wait_for("outcome=timed_out")
    assert "run_timeout_s" in (await alice.ask(f"/result {handle}")).error


async def test_clean_up_reaches_every_callers_threads_and_an_unsigned_conversations_memory(team):
    first = await team.host()
    alice, unsigned = await team.caller("alice"), await team.caller("bob", signed=False)
    hers, theirs = await asyncio.gather(remember(alice, word := new_word()), remember(unsigned, word))
    accounts = (await team.host(delete_threads_after_days=0.1 / 86400)).host.runtime.accounts
    user = accounts.conversation_user(alice.agent.prompt_subject, locator_of(theirs.conversation))
    assert word in str(await accounts.client(user).memory())
    await first.stop()

    async def all_is_gone():
        codes = [
            (await caller.ask(f"/result {old.handle}")).code for caller, old in ((alice, hers), (unsigned, theirs))
        ]
        return codes == [404, 404] and word not in str(await accounts.client(user).memory())

    assert await eventually(all_is_gone) and word in (await alice.ask("/memory")).answer


async def test_conversations_made_under_the_login_still_open_with_the_token(team):
    before = await team.host(**team.deerflow.settings, deerflow_token=None, shared_memory=True)
    callers = [await team.caller("alice"), await team.caller("bob", signed=False)]
    old = [await caller.ask("earlier words") for caller in callers]
    await before.stop()
    await team.host(**team.deerflow.settings)
    for caller, heard in zip(callers, old, strict=True):
        assert (await caller.ask(f"/result {heard.handle}")).answer == heard.answer
        assert "earlier words" in (await caller.ask(f"/continue {heard.conversation} @history")).answer
    assert (await callers[1].ask(f"/continue {old[1].conversation} /memory")).code == 403


async def test_no_input_chooses_a_user_or_takes_a_thread(team):
    host = await team.host()
    alice, bob = await team.caller("alice"), await team.caller("bob")
    hers = await remember(alice, word := new_word())
    thread, key = await thread_of(host, hers), team.nats.users["alice"].key
    claims = {"thread_id": thread, "user_id": key, "sender": key, "synadia": {"sender": key}}
    tries = [
        await bob.ask("@recall", **claims),
        await bob.ask(f"/continue {thread} @history"),
        await bob.ask(f"/key {thread} @recall"),
        await bob.ask("x", cosmo_input={"prompt": "@recall", **claims}),
    ]
    assert not any(word in f"{heard.text} {heard.error}" for heard in tries)
    assert word in (await alice.ask(f"/continue {hers.conversation} @history")).answer
    assert team.deerflow.token not in host.log + str(tries)


async def test_a_callers_own_account_shows_their_jobs_and_lends_its_memory(team):
    async def as_user(method, path, **request):
        return (await asyncio.to_thread(team.deerflow.call, method, path, **request)).json()

    account, word = (await as_user("GET", "/api/v1/auth/me"))["id"], new_word()
    await as_user("POST", "/api/memory/facts", json={"content": f"fact:{word}", "category": "context", "confidence": 1})
    host = await team.host(callers=team.listed(alice={"deerflow_user": account}))
    alice, bob = await team.caller("alice"), await team.caller("bob")
    hers, his = await asyncio.gather(alice.ask("@recall"), bob.ask("@recall"))
    assert word in hers.answer and word not in his.answer
    shown = {thread["thread_id"] for thread in await as_user("POST", "/api/threads/search", json={"limit": 100})}
    assert [await thread_of(host, heard) in shown for heard in (hers, his)] == [True, False]
    assert (await alice.ask("/forget")).answer and word not in str(await as_user("GET", "/api/memory"))


async def test_forget_also_erases_what_was_still_being_extracted(team):
    await team.host()
    alice, bob, word = await team.caller("alice"), await team.caller("bob"), new_word()
    assert (await alice.ask(f"@remember {word}")).answer and (await alice.ask("/forget")).answer
    await remember(bob, word)  # extractions run in order, so Alice's is over too

    async def is_forgotten():
        return word not in (await alice.ask("/memory")).answer

    assert await eventually(is_forgotten) and word in (await bob.ask("/memory")).answer


async def test_memory_is_refused_to_a_caller_with_no_user_of_their_own_and_skills_are_not(team):
    await team.host(**team.deerflow.settings, deerflow_token=None, shared_memory=True)
    alice = await team.caller("alice")
    assert [(await alice.ask(command)).code for command in ("/memory", "/forget")] == [403, 403]
    assert "deep-research" in (await alice.ask("/skills")).answer
