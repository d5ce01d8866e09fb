"""The schema's versions, and each way in which a database can fail."""

import asyncio
import json
import resource
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from cosmo_deerflow import DeerFlowNeuron
from cosmo_deerflow.errors import BadSetting, StoreFailed
from cosmo_deerflow.settings.loading import load_settings
from cosmo_deerflow.store import schema
from cosmo_deerflow.store.database import query
from cosmo_deerflow.store.sqlite import Sqlite
from tests.harness.callers import calling, until, words
from tests.harness.postgres import PostgresServer
from tests.harness.processes import cli, cli_here, free_port
from tests.store.conftest import new_job, store_at


@pytest.fixture(autouse=True)
def _frequent_checks(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.host.health.CHECK_EVERY_S", 0.6)


@pytest.fixture
def short_timeout(monkeypatch):
    """Only for a test that waits it out: on a busy machine, ordinary work can take as long."""
    monkeypatch.setattr("cosmo_deerflow.store.database.TIMEOUT_S", 0.5)


async def opened(url):
    await (store := store_at(url)).database.open()
    return store


async def test_hosts_that_start_together_migrate_once_and_keep_the_rows(job_store, monkeypatch):
    first = await asyncio.gather(*(opened(job_store) for _ in range(4)))
    await first[0].add(job := new_job("j"), None)
    later = ("ALTER TABLE cosmo_jobs ADD COLUMN note TEXT", "UPDATE cosmo_jobs SET note = id")
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, later])
    second = await asyncio.gather(*(opened(job_store) for _ in range(4)))
    assert len({store.database.id for store in first + second}) == 1 and await second[0].get("j") == job
    assert list(await second[0].database.read(query("SELECT note FROM cosmo_jobs"))) == [("j",)]
    await asyncio.gather(*(store.database.aclose() for store in first + second))


async def test_a_migration_that_fails_changes_nothing(job_store, monkeypatch):
    await (store := await opened(job_store)).add(job := new_job("j"), None)
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("DELETE FROM cosmo_jobs", "SELECT * FROM none")])
        with pytest.raises(StoreFailed):
            await store.database.check()
    await store.database.check()
    assert await store.get("j") == job
    await store.database.aclose()


async def test_a_store_of_version_1_opens_whole(job_store, standin):
    """version-1.json has the rows of a completed job with a file, one that asks and one that failed."""
    stored = json.loads(Path(__file__).with_name("version-1.json").read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        database = (await opened(job_store)).database
        for table, row in stored["rows"]:
            values = [value["bytes"].encode() if isinstance(value, dict) else value for value in row.values()]
            marks = ", ".join(f"${at}" for at in range(1, len(row) + 1))
            await database.write(query(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", *values))
        await database.aclose()
    async with DeerFlowNeuron(deerflow_url=standin.url, job_store=job_store) as neuron:
        assert [await neuron(dict(input)) for input, _ in stored["replies"]] == [
            reply for _, reply in stored["replies"]
        ]


async def test_a_schema_that_is_newer_than_the_code_is_refused_at_the_start_and_later(job_store, standin, embed_host):
    host = await embed_host(standin, job_store=job_store)
    newer = await opened(job_store)
    await newer.database.write(query("UPDATE cosmo_store SET version = 99"))
    assert "version 99" in (await until(host.host.obstacles))[0]
    async with host.caller() as caller:
        assert "Upgrade cosmo-deerflow" in (await caller.ask("hi")).error
    with pytest.raises(StoreFailed, match="version 99"):
        await embed_host(standin, job_store=job_store)
    assert standin.runs == []
    await newer.database.aclose()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("corrupt", "not a database"),
        ("folder", "unable to open"),
        ("no folder", "Not a directory"),
        ("cut", "malformed"),
    ],
)
async def test_a_file_that_cannot_be_used_is_one_line_and_starts_no_run(standin, shared_nats, tmp_path, fault, cause):
    path = tmp_path / "jobs.db"
    if fault == "cut":
        await (await opened(f"sqlite:///{path}")).database.aclose()
        path.write_bytes(path.read_bytes()[:5000])
    elif fault == "folder":
        path.mkdir()
    else:
        path.write_text("not SQLite" * 100)
    url = f"sqlite:///{path}" + "/below/jobs.db" * (fault == "no folder")
    async with DeerFlowNeuron(deerflow_url=standin.url, job_store=url) as neuron:
        error = await neuron({"prompt": "hi"})
    assert (cause in error["message"], error["recoverable"], standin.runs) == (True, False, [])
    flags = ["--job-store", url, "--deerflow-url", standin.url, "--nats-url", shared_nats.url, "--owner", "me"]
    report = json.loads((await asyncio.to_thread(cli_here, "doctor", *flags)).stdout)
    assert ([name for name, holds in report["checks"].items() if not holds], report["messages"]) == (
        ["job_store"],
        [error["message"]],
    )
    if fault == "corrupt":
        started = await asyncio.to_thread(cli, "start", *flags)
        assert (started.returncode, started.stderr) == (1, f"error: {error['message']}\n")


async def test_a_locked_file_is_named_by_a_prompt_and_by_readyz_and_results_are_still_given(
    standin, embed_host, tmp_path, short_timeout
):
    host = await embed_host(standin, job_store=f"sqlite:///{tmp_path}/jobs.db", metrics_port=(port := free_port()))
    async with host.caller() as caller, httpx.AsyncClient(verify=False) as http:
        done = await caller.ask("@tokens 1")
        with closing(sqlite3.connect(tmp_path / "jobs.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert "database is locked" in (await caller.ask("hi")).error
            assert (await caller.ask(f"/result {done.handle}")).answer == words(1)
            await until(host.host.obstacles)
            ready = await http.get(f"http://127.0.0.1:{port}/readyz")
            assert (ready.status_code, "database is locked" in ready.text, len(standin.runs)) == (503, True, 1)
        assert (await caller.ask("@tokens 2")).answer == words(2)


async def test_a_write_waits_for_another_process_without_holding_up_the_event_loop(tmp_path):
    store = await opened(f"sqlite:///{tmp_path}/jobs.db")
    with closing(sqlite3.connect(tmp_path / "jobs.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        asyncio.get_running_loop().call_later(0.05, other.rollback)
        job = await store.add(new_job("j"), None)
    assert await store.get("j") == job
    await store.database.aclose()


async def test_the_write_ahead_log_does_not_grow_with_the_jobs(tmp_path):
    store, sizes = await opened(f"sqlite:///{tmp_path}/jobs.db"), []
    for number in range(1200):
        await store.add(new_job(f"j{number}", f"t{number}"), None)
        sizes.append((tmp_path / "jobs.db-wal").stat().st_size)
    assert sizes[-1] < 2 * sizes[300]
    await store.database.aclose()


async def test_a_disk_that_takes_no_more_starts_no_run(standin, start_host, nats_server):
    host = await start_host(standin)
    async with calling(nats_server.url) as caller:
        assert (await caller.ask("@tokens 1")).answer == words(1)
        _, most = resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (100_000, most))
        assert "job store" in (error := (await caller.ask("hi")).error) and "disk" in error
        resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (most, most))
        assert ((await caller.ask("@tokens 2")).answer, len(standin.runs)) == (words(2), 2)


async def test_the_file_is_its_owners_alone_even_if_it_was_restored_otherwise(standin, tmp_path, monkeypatch):
    monkeypatch.delenv("COSMO_DEERFLOW_JOB_STORE")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for _ in range(2):
        async with DeerFlowNeuron(deerflow_url=standin.url) as neuron:
            await neuron({"prompt": "hi"})
            files = list(tmp_path.glob("cosmo-deerflow/jobs/*"))
            assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600] * 3
        min(files).chmod(0o644)


def test_a_neuron_keeps_its_jobs_through_two_event_loops(deerflow_gateway, job_store):
    for url in (job_store, "sqlite:///:memory:"):
        neuron = DeerFlowNeuron(deerflow_url=deerflow_gateway.url, job_store=url, scope=url)

        async def use(neuron=neuron):
            async with neuron:
                await neuron({"prompt": "hi"})
                return len((await neuron({"action": "list"}))["meta"]["jobs"])

        assert [asyncio.run(use()) for _ in range(2)] == [1, 2]


async def test_a_read_only_or_missing_database_is_named_without_the_password(shared_postgres, standin):
    url = shared_postgres.new_database()
    shared_postgres.sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on")
    away = f"postgresql://me:s3cret@127.0.0.1:{free_port()}/jobs"
    with_password = {url: "read-only", shared_postgres.url("none"): "does not exist", away: "is away"}
    with_password[f"{url}?sslmode=s3cret"] = "not valid"
    for given, cause in with_password.items():
        async with DeerFlowNeuron(
            deerflow_url=standin.url, job_store=given.replace("postgres@", "postgres:s3cret@")
        ) as neuron:
            error = await neuron({"prompt": "hi"})
        assert cause in error["message"] and "s3cret" not in error["message"]
    assert "s3cret" not in str(load_settings({"job_store": f"{away}?password=s3cret"}).redacted()) and not standin.runs


@pytest.mark.parametrize(
    "url",
    [
        "jobs.db",
        "sqlite://jobs.db",
        "sqlite:///",
        "mysql://db/jobs",
        "postgresql://me:s3/cret@db/x",
        "postgresql://me:s3cret/x",
    ],
)
def test_a_bad_url_is_a_bad_setting(url):
    with pytest.raises(BadSetting, match="job_store: must be sqlite:///PATH") as refusal:
        load_settings({"job_store": url})
    assert "cret" not in str(refusal.value)


async def test_a_host_that_is_paused_in_a_transaction_does_not_keep_postgres_locked(shared_postgres, short_timeout):
    url = shared_postgres.new_database()
    paused, other = await opened(url), await opened(url)
    await other.add(new_job("j"), None)
    connection = await (await paused.database._pool()).acquire()
    await connection.execute("BEGIN; UPDATE cosmo_jobs SET lease = 0")
    await asyncio.sleep(0.2)
    await other.renew(["owner"])
    assert (await other.due())[0] == []
    await asyncio.gather(paused.database.aclose(), other.database.aclose())


async def test_runs_under_way_outlive_a_restart_of_postgres(standin, embed_host):
    with await asyncio.to_thread(PostgresServer) as server:
        host = await embed_host(standin, job_store=server.url("postgres"))
        async with host.caller() as caller:
            runs = [caller.begin(f"@tokens {count} 0.1") for count in (10, 40)]
            await until(lambda: all(heard.text for heard, _ in runs))
            await asyncio.to_thread(server.kill)
            assert "PostgreSQL is away" in (await caller.ask("hi")).error
            await until(lambda: standin.runs[0].status == "success" or standin.runs[1].status == "success")
            await asyncio.to_thread(server.start)
            assert [(await task).answer for _, task in runs] == [words(10), words(40)]
        assert (len(standin.runs), host.log.count("outcome=answer")) == (2, 2)
        await host.stop()


async def test_a_write_does_not_wait_for_a_search(job_store):
    store, numbers = await opened(job_store), "SELECT 1 UNION ALL SELECT n + 1 FROM many WHERE n < 3000000"
    count = query(f"WITH RECURSIVE many (n) AS ({numbers}) SELECT count(*) FROM many")
    searching = asyncio.create_task(store.database.scan(count))
    await asyncio.sleep(0.02)
    await store.add(new_job("j"), None)
    assert not searching.done() and (await searching)[0][0] == 3_000_000
    await store.database.aclose()


def test_a_late_reading_does_not_set_the_clock_back_and_a_step_does():
    (database := Sqlite(":memory:")).set_clock(1000)
    database.set_clock(999.5)
    assert database.now() > 999.99
    database.set_clock(900)
    assert database.now() < 950
