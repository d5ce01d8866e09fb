from datetime import datetime

from tests.harness.callers import words


async def test_jobs_are_listed_with_the_most_recently_active_first(gateway, replica):
    host, other = await replica(gateway), await replica(gateway)
    asked = await host("@ask", key="asks")
    done = (await host.ok("@tokens 3", conversation="case"))["meta"]
    failed = await host("@fail 401")
    running = await host.detach("@sleep 30", conversation="case")
    jobs = await other.jobs()
    assert [(job["state"], job["handle"], job["key"]) for job in jobs] == [
        ("running", running["handle"], None),
        ("failed", failed["handle"], None),
        ("completed", done["handle"], None),
        ("input_required", asked["context"]["handle"], "asks"),
    ]
    assert (jobs[2]["id"], jobs[2]["conversation"], jobs[2]["title"]) == (done["job_id"], "case", done["title"])
    assert jobs[2]["tokens"] == done["total_usage"]["total_tokens"]
    assert datetime.fromisoformat(jobs[2]["created_at"]) <= datetime.fromisoformat(jobs[2]["updated_at"])
    assert [job["id"] for job in await other.jobs(offset=1, limit=2)] == [job["id"] for job in jobs[1:3]]

    await other.ok(action="stop", handle=running["job_id"])
    assert (await other.answer(asked, "@tokens 2"))["response"] == words(2)
    assert [job["state"] for job in await host.jobs()] == ["completed", "cancelled", "failed", "completed"]


async def test_a_page_costs_deerflow_nothing(standin, replica):
    host = await replica(standin)
    ids = [(await host.ok("hi"))["meta"]["job_id"] for _ in range(12)]
    before = standin.requests.total()
    assert [job["id"] for job in await host.jobs(limit=5)] == ids[::-1][:5]
    assert [job["id"] for job in await host.jobs(offset=9)] == ids[::-1][9:]
    assert standin.requests.total() == before
