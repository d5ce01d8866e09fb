import asyncio
from datetime import UTC, datetime

import pytest

from tests.harness.callers import words
from tests.jobs.conftest import play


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


async def test_a_list_is_filtered_by_state_time_and_text(gateway, replica):
    host = await replica(gateway)
    done = (await host.ok("Die STRASSE  zum\n\uff23afé, 100% of 市场", key="q3/Acme"))["meta"]
    await asyncio.sleep(0.05)
    between = datetime.now(UTC).isoformat()
    failed, running = await host("Acme's \\ fall @fail 401"), await host.detach(play({"sleep": 30}))
    await host.ok("only Europe", action="steer", handle=running["handle"])
    names = {done["job_id"]: "done", (await host.status(failed))["id"]: "failed", running["job_id"]: "running"}
    for filters, expected in [
        ({"state": "FAILED"}, "failed"),
        ({"since": between}, "running failed"),
        ({"since": "7d"}, "running failed done"),
        ({"since": "2999-01-01"}, ""),
        ({"search": "acme"}, "failed done"),
        ({"search": "acme", "state": "completed"}, "done"),
        ({"search": "acme", "offset": 1}, "done"),
        ({"search": "straße zum café"}, "done"),
        ({"search": "市场"}, "done"),
        ({"search": "%"}, "done"),
        ({"search": "_"}, ""),
        ({"search": "'s \\"}, "failed"),
        ({"search": "europe"}, "running"),
    ]:
        assert " ".join(names[job["id"]] for job in await host.jobs(**filters)) == expected, filters
    await host.ok(action="stop", handle=running["handle"])


@pytest.mark.parametrize(
    "filters", [{"state": "done"}, {"since": "last week"}, {"since": 5}, {"search": " "}, {"search": "x" * 2000}]
)
async def test_a_bad_filter_is_named(standin, replica, filters):
    error = await (await replica(standin))(action="list", **filters)
    assert (error["code"], *filters) == ("BAD_INPUT", next(name for name in filters if name in error["message"]))
