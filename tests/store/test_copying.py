"""A whole store, copied between the databases by `backup` and `restore`."""

import asyncio
import sqlite3
import stat
import subprocess
import sys
import tracemalloc
from contextlib import aclosing, closing

import pytest

from cosmo_deerflow.errors import BadSetting, Busy, StoreFailed
from cosmo_deerflow.store import copying, schema
from cosmo_deerflow.store.database import query
from cosmo_deerflow.store.opening import database_at
from tests.harness.processes import cli_here

VALUES = {"TEXT": "zoë\t\\N\n'", "BIGINT": 1 << 40, "DOUBLE PRECISION": 1798000000.123456, "BYTEA": b"\0\xff12"}


def columns():
    """The types of every table's columns, as SQLite itself finds them."""
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(";".join(statement for migration in schema.MIGRATIONS for statement in migration))
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: [row[2] for row in connection.execute(f"PRAGMA table_info({name})")] for (name,) in tables}


async def filled(url, mebibytes=0):
    """Puts a row into every table, and a file of that size."""
    async with aclosing(database_at(url)) as database:
        for table, types in columns().items():
            places = ", ".join(f"${number}" for number in range(1, len(types) + 1))
            await database.write(query(f"INSERT INTO {table} VALUES ({places})", *map(VALUES.get, types)))
        for start in range(mebibytes):
            await database.write(query("INSERT INTO cosmo_chunks VALUES ('c', $1, 'j', $2)", start, b"x" * (1 << 20)))
    return url


async def contents(url):
    async with aclosing(database_at(url)) as database:
        tables = {table: await database.read(query(f"SELECT * FROM {table}")) for table in columns()}
        return database.id, database.created, tables


async def count(url, table):
    async with aclosing(database_at(url)) as database:
        return (await database.read(query(f"SELECT count(*) FROM {table}")))[0][0]


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(copying, "LEAVING_S", 0.3)


async def test_every_table_and_the_id_go_to_postgres_and_back(tmp_path, shared_postgres):
    first, postgres = await filled(f"sqlite:///{tmp_path}/a.db"), shared_postgres.new_database()
    await contents(postgres)  # as `doctor` would, this gives the target tables and an id of its own
    assert await copying.restore(first, postgres) == 1
    await copying.restore(postgres, back := f"sqlite:///{tmp_path}/b.db")
    assert await contents(first) == await contents(postgres) == await contents(back)


async def test_a_store_in_use_is_backed_up_to_one_private_file_and_is_not_moved_or_filled(new_store, tmp_path):
    source, target = await filled(new_store()), new_store()
    (folder := tmp_path / "backups").mkdir()
    async with aclosing(database_at(source)) as host, aclosing(database_at(target)) as early_host:
        await asyncio.gather(host.open(), early_host.open())
        await copying.back_up(source, file := folder / "a.db")
        for url in source, f"sqlite:///{file}":
            with pytest.raises(Busy, match="stop its hosts"):
                await copying.restore(url, target)
        await host.check()
    assert ([*folder.iterdir()], stat.S_IMODE(file.stat().st_mode)) == ([file], 0o600)
    kept = file.read_bytes()
    await copying.restore(f"sqlite:///{file}", target)
    assert await contents(target) == await contents(source) and file.read_bytes() == kept


async def test_a_target_that_is_not_empty_keeps_what_it_has(new_store):
    source, target = await filled(new_store()), await filled(new_store())
    before = await contents(target)
    for url, cause in (source, "is not empty"), (target, "the job store itself"):
        with pytest.raises(BadSetting, match=cause):
            await copying.restore(url, target)
    assert await contents(target) == before


async def test_a_row_that_the_target_refuses_is_a_named_error_and_nothing_is_copied(job_store, tmp_path):
    source = await filled(f"sqlite:///{tmp_path}/twice.db")
    with closing(sqlite3.connect(tmp_path / "twice.db")) as file:
        file.executescript("""CREATE TABLE twice AS SELECT * FROM cosmo_jobs UNION ALL SELECT * FROM cosmo_jobs;
            DROP TABLE cosmo_jobs; ALTER TABLE twice RENAME TO cosmo_jobs""")
    with pytest.raises(StoreFailed, match="Nothing was copied"):
        await copying.restore(source, job_store)
    assert await count(job_store, "cosmo_jobs") == 0


async def test_an_older_backup_is_migrated_and_a_newer_one_refused(job_store, tmp_path, monkeypatch):
    source = await filled(f"sqlite:///{tmp_path}/old.db")
    with monkeypatch.context() as later:
        later.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("ALTER TABLE cosmo_jobs ADD COLUMN note TEXT",)])
        assert await copying.restore(source, job_store) == 1
    with pytest.raises(StoreFailed, match="Upgrade"):
        await copying.restore(source, f"sqlite:///{tmp_path}/new.db")


@pytest.mark.slow
async def test_a_large_copy_that_is_killed_leaves_nothing_and_runs_again_in_little_memory(job_store, tmp_path):
    source = await filled(f"sqlite:///{tmp_path}/large.db", mebibytes=200)
    dies = f"""
import asyncio, os
from cosmo_deerflow.store import copying
rows = copying._SqliteEnd.rows
async def until_killed(self, statement):
    async for row in rows(self, statement):
        if row[:2] == ("c", 100):
            os.kill(os.getpid(), 9)
        yield row
copying._SqliteEnd.rows = until_killed
asyncio.run(copying.restore({source!r}, {job_store!r}))
"""
    assert subprocess.run([sys.executable, "-c", dies]).returncode == -9
    assert (await count(job_store, "cosmo_jobs"), await count(job_store, "cosmo_chunks")) == (0, 0)
    tracemalloc.start()
    try:
        await copying.restore(source, job_store)
        await copying.back_up(job_store, tmp_path / "backup.db")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert await count(f"sqlite:///{tmp_path}/backup.db", "cosmo_chunks") == 201


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["backup", "notes.txt"], "is there already"),
        (["backup", "absent/a.db"], "cannot be written"),
        (["backup", "a.db"], "There is no job store"),
        (["backup", "a.db", "--job-store", "sqlite:///:memory:"], "in memory"),
        (["backup", "postgresql://u:hush@127.0.0.1/d"], "use `restore`"),
        (["restore", "absent.db"], "There is no job store"),
        (["restore", "notes.txt"], "not a database"),
        (["restore", "mysql://u:hush@127.0.0.1/d"], "must be sqlite:///PATH"),
        (["restore", "postgresql://u:hush@127.0.0.1:{port}/d"], "does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_file(args, cause, tmp_path, monkeypatch, shared_postgres):
    monkeypatch.chdir(tmp_path)
    (notes := tmp_path / "notes.txt").write_text("mine" * 100)
    args = [arg.format(port=shared_postgres.port) for arg in args]
    refused = cli_here(*args, env={"COSMO_DEERFLOW_JOB_STORE": "sqlite:///store.db"})
    assert refused.returncode and cause in refused.stderr
    assert (refused.stderr.count("\n"), "hush" in refused.stderr) == (1, False)
    assert ([*tmp_path.iterdir()], notes.read_text()) == ([notes], "mine" * 100)
