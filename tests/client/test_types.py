"""What mypy makes of a user's program."""

import re
import subprocess

import pytest

from tests.harness.processes import BIN, ROOT

PROGRAM = """
from typing import assert_type

from pydantic import BaseModel, JsonValue

from cosmo_deerflow import BridgeError, Client, DeerFlowAxon, Job, JobResult, SyncClient
from cosmo_deerflow import Clinet  # attr-defined


class Company(BaseModel):
    name: str


async def main() -> None:
    DeerFlowAxon(neuron_id="df", modee="pro")  # call-arg
    Client.connect(nats_urll="nats://a")  # call-arg
    async with Client.connect(owner="acme") as deerflow:
        await deerflow.run("hi", modee="pro")  # call-arg
        await deerflow.run("hi", mode="turbo")  # arg-type
        r = await deerflow.run("hi", mode="pro", files=["a"], on_question=lambda q: q.options[0])
        r["respnse"]  # index
        r.txt  # attr-defined
        assert_type(r.data, JsonValue)
        assert_type(await r.files["a"].read(), bytes)
        assert_type((await deerflow.run("hi", output=Company)).data, Company)
        job = await deerflow.start("hi", key="k", output=list[Company])
        assert_type(await job.result(), JobResult[list[Company]])
        assert_type(deerflow.job(job.handle), Job[JsonValue])
    with SyncClient.connect() as plain:
        assert_type(plain.run("hi", output=Company).data, Company)
        assert_type(plain.start("hi").result().files["a"].read(), bytes)
        plain.jobs(state="done")  # arg-type
    if BridgeError("").code == "BUSSY":  # comparison-overlap
        pass
"""


@pytest.mark.slow  # with no cache, mypy reads every library first
@pytest.mark.timeout(300)
def test_mypy_rejects_each_mistake_and_nothing_else(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [BIN / "mypy", "--follow-imports=silent", program]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = {(int(line), code) for line, code in re.findall(r"program.py:(\d+): error: .*\[([\w-]+)\]$", said, re.M)}
    due = {(number, line.split("# ")[1]) for number, line in enumerate(PROGRAM.split("\n"), 1) if "# " in line}
    assert found == due, said
