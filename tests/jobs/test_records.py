"""A finished job is a record."""

from tests.jobs.conftest import contents, play, present


async def test_a_jobs_file_keeps_its_bytes_when_a_later_job_writes_over_it(gateway, replica):
    host = await replica(gateway)
    first = await host.ok(play(*present("memo.md", "BUY"), {"text": "Done."}), conversation="case")
    second = await host.ok(play(*present("memo.md", "SELL"), {"text": "Done."}), conversation="case")
    assert (contents(first), contents(second)) == ({"memo.md": "BUY"}, {"memo.md": "SELL"})
    handle = first["meta"]["handle"]
    assert contents(await host.ok(action="result", handle=handle)) == {"memo.md": "BUY"}
    assert contents(await host.ok(action="file", handle=handle, filename="memo.md")) == {"memo.md": "BUY"}
