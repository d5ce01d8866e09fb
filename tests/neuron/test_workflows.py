"""A stock orchestrator and the `cosmo` command, against `start --namespace`."""

import asyncio
import base64
import json
import subprocess

import pytest
from cosmonapse import SignalType

from tests.harness.callers import code_of, dispatch, inline, orchestrating, output_of, until, unwrapped, words
from tests.harness.processes import BIN

ENDS = (SignalType.AGENT_OUTPUT, SignalType.ERROR)


def test_cosmo_dispatch_gets_the_answer(served):
    flags = ["--url", served.nats_url, "-n", served.name, "--neuron", "deerflow", "--json"]
    command = [BIN / "cosmo", "dispatch", *flags, "--input", '{"prompt": "@tokens 3"}']
    signal = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (signal["type"], signal["payload"]["result"]["response"]) == ("FINAL", words(3))


async def test_the_output_is_the_final_answer_with_its_files(orchestrator):
    output = output_of(await dispatch(orchestrator, prompt="@artifact"))
    [report] = output["meta"]["artifacts"]
    assert (output["response"], report["filename"], report["size"]) == ("Report ready.", "report.md", 1033)
    assert base64.b64decode(report["content"]).startswith(b"# Report\n")
    assert all(output["meta"][key] for key in ("conversation", "handle", "thread_id", "run_id", "title", "usage"))


@pytest.mark.parametrize("key", ["text", "query", "content", "message"])
async def test_the_prompts_other_spellings_work(orchestrator, key):
    assert output_of(await dispatch(orchestrator, **{key: "@tokens 1"}))["response"] == "w0 "


async def test_earlier_messages_are_history_and_the_last_is_the_prompt(orchestrator):
    said = [("user", "I am Ann"), ("assistant", "Hello"), ("user", "@history")]
    messages = [{"role": role, "content": content} for role, content in said]
    history = unwrapped(output_of(await dispatch(orchestrator, messages=messages))["response"])
    assert history.startswith("HISTORY: I am Ann") and history.endswith("@history")


async def test_tasks_run_at_the_same_time(orchestrator):
    slow = asyncio.create_task(dispatch(orchestrator, prompt="@tokens 80 0.05"))
    assert output_of(await dispatch(orchestrator, prompt="@tokens 1"))["response"] == "w0 "
    assert not slow.done()
    assert output_of(await slow)["response"] == words(80)


async def test_plans_tools_and_subagents_are_signals_and_text_is_not(orchestrator):
    seen = []

    async def note(signal):
        seen.append(signal)

    await orchestrator.synapse.subscribe(f"cosmonapse.{orchestrator.namespace}.*", note)
    for prompt in ("@todos", "@delegate"):
        await dispatch(orchestrator, prompt=prompt, mode="ultra")
    await until(lambda: sum(signal.type in ENDS for signal in seen) == 2)
    of = lambda kind: [signal.payload for signal in seen if signal.type is kind]  # noqa: E731
    assert [call["tool"] for call in of(SignalType.TOOL_CALL)] == ["write_todos", "write_todos", "task"]
    assert [set(result) for result in of(SignalType.TOOL_RESULT)] == [{"tool", "call_id"}] * 3
    assert len(of(SignalType.PLAN)) == 2
    kinds = [sync["snapshot"]["kind"] for sync in of(SignalType.CONTEXT_SYNC)]
    assert [kind for kind in kinds if kind != "usage"] == ["run", "run", "subagent", "subagent"]


async def test_a_terminal_caller_gets_its_final_after_two_questions(orchestrator):
    async with await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@options"}, scope="terminal") as path:
        first = await path.wait(60)
        assert first.payload["context"]["options"] == ["PostgreSQL", "SQLite"]
        await orchestrator.respond_to_clarification(first, answer="@ask")
        await orchestrator.respond_to_clarification(await path.wait(60), answer="@history")
        final = await path.wait(60)
    assert final.type is SignalType.FINAL and "@options" in output_of(final)["response"]
    assert output_of(final)["meta"]["thread_id"] == first.payload["context"]["thread_id"]


async def test_a_structured_answer_is_checked_and_the_question_stays_open(orchestrator):
    question = await dispatch(orchestrator, prompt="@form")

    async def answer(value):
        async with await orchestrator.observe_pathway(question.trace_id) as path:
            await orchestrator.respond_to_clarification(question, answer=value)
            return await path.wait(60)

    assert 'days: "x" is not of type' in (await answer({"city": "Oslo", "days": "x"})).payload["message"]
    assert unwrapped(output_of(await answer({"city": "Oslo"}))["response"]) == "echo: city: Oslo"
    assert code_of(await answer({"city": "Rome"})) == "ALREADY_ANSWERED"


async def test_two_tasks_of_one_trace_have_their_own_threads_and_questions(orchestrator):
    async with await orchestrator.dispatch(neuron="deerflow", input={"prompt": "I am Ann @ask"}) as path:
        await orchestrator.dispatch_task(neuron="deerflow", input={"prompt": "I am Bob @ask"}, trace_id=path.trace_id)
        histories = []
        for question in [await path.wait(60), await path.wait(60)]:
            await orchestrator.respond_to_clarification(question, answer="@history")
            histories.append(output_of(await path.wait(60))["response"])
    assert sorted(("Ann" in history, "Bob" in history) for history in histories) == [(False, True), (True, False)]


async def test_a_workflow_chooses_its_keys_but_never_a_thread(orchestrator, caller):
    first = output_of(await dispatch(orchestrator, prompt="I am Ann", conversation="case 17/a"))["meta"]
    assert "Ann" in output_of(await dispatch(orchestrator, prompt="@history", conversation="case 17/a"))["response"]
    other = await dispatch(orchestrator, prompt="@history", conversation=first["thread_id"])
    assert "Ann" not in output_of(other)["response"]
    assert code_of(await dispatch(orchestrator, prompt="@history", thread_id=first["thread_id"])) == "BAD_INPUT"
    theirs = await caller.ask("hello")
    assert code_of(await dispatch(orchestrator, prompt="hi", conversation=theirs.conversation)) == "NOT_FOUND"
    assert code_of(await dispatch(orchestrator, action="result", handle=theirs.handle)) == "NOT_FOUND"


async def test_a_synadia_callers_text_is_not_broadcast(served, caller):
    overheard = await caller.nc.subscribe("cosmonapse.>")
    await caller.ask("a private matter")
    await caller.nc.flush()
    assert not [m for _ in range(overheard.pending_msgs) if b"private" in (m := await overheard.next_msg()).data]
    assert "private matter" not in served.host.log


async def test_a_model_failure_is_an_error_that_no_retry_would_mend(orchestrator):
    error = (await dispatch(orchestrator, prompt="@fail 401")).payload
    assert (error["code"], error["recoverable"], "401" in error["message"]) == ("MODEL_FAILED", False, True)


async def test_detach_result_and_stop(orchestrator):
    quick, slow = [
        output_of(await dispatch(orchestrator, action="detach", prompt=prompt, attachments=[inline("n.txt", b"noted")]))
        for prompt in ("@read n.txt", "@tokens 600 0.05")
    ]
    assert (
        output_of(await dispatch(orchestrator, action="result", handle=quick["meta"]["handle"]))["response"]
        == "FILE: noted"
    )
    assert output_of(await dispatch(orchestrator, action="stop", handle=slow["meta"]["handle"]))["meta"]["stopped"]
    assert code_of(await dispatch(orchestrator, action="result", handle=slow["meta"]["handle"])) == "RUN_CANCELLED"


async def test_a_busy_conversation_refuses_and_leaves_its_run_alone(orchestrator):
    meta = output_of(await dispatch(orchestrator, action="detach", prompt="@tokens 40 0.05"))["meta"]
    assert code_of(await dispatch(orchestrator, prompt="hi", conversation=meta["conversation"])) == "BUSY"
    assert output_of(await dispatch(orchestrator, action="result", handle=meta["handle"]))["response"] == words(40)


async def test_models_lists_what_may_be_chosen(orchestrator):
    offered = output_of(await dispatch(orchestrator, action="models"))["meta"]
    chosen = {"mode": offered["modes"][1], "model": offered["models"][-1], "assistant": offered["assistants"][0]}
    assert output_of(await dispatch(orchestrator, prompt="@tokens 1", **chosen))["response"] == "w0 "


async def test_cosmo_answer_resumes_a_question(served, orchestrator):
    command = [BIN / "cosmo", "answer", "--url", served.nats_url, "-n", served.name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    answerer = await asyncio.create_subprocess_exec(*command, **pipes)
    try:
        answerer.stdin.write(b"2\n")
        await answerer.stdout.readline()  # it is listening
        async with await orchestrator.dispatch(
            neuron="deerflow", input={"prompt": "@options"}, scope="terminal"
        ) as path:
            assert unwrapped(output_of(await path.wait_for(SignalType.FINAL, 60))["response"]) == "echo: SQLite"
    finally:
        answerer.kill()
        await answerer.wait()


async def test_a_failed_run_logs_the_tokens_that_it_used(standin, start_host, nats_server):
    host = await start_host(standin, "--no-synadia")
    async with orchestrating(nats_server.url) as orchestrator:
        assert "Recursion limit" in (await dispatch(orchestrator, prompt="@loop 500")).payload["message"]
    assert int(host.wait_for(r"tokens=(\d+) outcome=run_failed")[1]) > 5000


async def test_each_run_logs_one_line_without_its_prompt(served, orchestrator):
    signal = await dispatch(orchestrator, prompt="confidential @tokens 1")
    meta = output_of(signal)["meta"]
    [line] = [line for line in served.host.log.splitlines() if meta["run_id"] in line]
    assert f"trace={signal.trace_id} thread={meta['thread_id']} run={meta['run_id']} " in line
    assert f" job={meta['job_id']} caller=workflow duration_s=" in line
    assert line.endswith(f"tokens={meta['total_usage']['total_tokens']} outcome=answer")
    assert "confidential" not in served.host.log


async def test_three_replicas_run_each_task_once(standin, start_host, nats_server):
    hosts = await asyncio.gather(*(start_host(standin, "--no-synadia") for _ in range(3)))
    async with orchestrating(nats_server.url) as orchestrator:
        ask = {"input": {"prompt": "@tokens 1"}}
        offers = [
            await orchestrator.dispatch_offer(capabilities=["research"], deadline_ms=5000, **ask) for _ in range(5)
        ]
        answers = await asyncio.gather(
            *(orchestrator.dispatch_and_wait(neuron="deerflow", **ask) for _ in range(40)),
            *(orchestrator.dispatch_and_wait(capabilities=["research"], **ask) for _ in range(15)),
            *(offer.wait(30) for offer in offers),
        )
    assert [output_of(answer)["response"] for answer in answers] == ["w0 "] * 60
    assert len(standin.runs) == 60 and all("outcome=answer" in host.log for host in hosts)


async def test_a_later_host_takes_a_plain_answer_once_and_as_it_was_asked(gateway, start_host, nats_server):
    first = await start_host(gateway, "--no-synadia")
    async with orchestrating(nats_server.url) as orchestrator:
        path = await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@ask", "mode": "pro"}, scope="terminal")
        question, plans = await path.wait(60), []
        path.on(SignalType.PLAN)(plans.append)
        first.kill()
        await asyncio.gather(start_host(gateway, "--no-synadia"), start_host(gateway, "--no-synadia"))
        await orchestrator.answer_clarification(question, answer="@todos")  # what `cosmo answer` sends
        final = await path.wait(60)
        assert (final.type, output_of(final)["response"], bool(plans)) == (SignalType.FINAL, "Plan done.", True)
        async with await orchestrator.observe_pathway(question.trace_id) as again:
            await orchestrator.answer_clarification(question, answer="again")
            assert code_of(await again.wait(60)) == "ALREADY_ANSWERED"
    assert len(gateway.call("GET", f"/api/threads/{question.payload['context']['thread_id']}/runs").json()) == 2
