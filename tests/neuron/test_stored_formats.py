"""Version 1 of what users keep: keys, handles and metadata. These values must open in every release."""

import json

import msgspec
import pytest

from cosmo_deerflow.errors import GatewayError
from cosmo_deerflow.jobs import released
from cosmo_deerflow.model import ids as keys
from cosmo_deerflow.model.jobs import Run
from cosmo_deerflow.threads import records

CHOICE = {"mode": "pro", "model": None, "assistant": "lead_agent"}
USAGE = {"input_tokens": 100, "output_tokens": 3, "total_tokens": 103}
JOB = {"v": 1, "id": "j1_" + "0" * 24, "state": "failed", "created": 1.5, "updated": 2.5, "sender": "UA"}
JOB |= {"counted": "r", "one_handle": True, "key": "k", "budget": 9, "usage": USAGE, "total_usage": USAGE}
VERSION_1 = [
    (records.ThreadRecord, {"v": 1, "locator": "ab" * 12, "conversation": "notes", "made": True}),
    (
        Run,
        {
            "v": 1,
            "tag": "0f",
            "deadline": 1.5,
            "choice": CHOICE,
            "detached": True,
            "after_message": "m",
            "after_files": 2,
        },
    ),
    (released.EndRecord, {"checkpoint_id": "1f2", "files": ["/mnt/user-data/outputs/a.md"]}),
    (records.KeyRecord, {"v": 1, "job": JOB["id"], "locator": "ab" * 12, "fingerprints": ["f"]}),
    (
        released.JobRecord,
        JOB | {"error": {"code": "RUN_FAILED", "cause": "Lost", "recoverable": True, "is_stop": False}},
    ),
    (released.Pointer, {"v": 1, "user": "cd-1", "thread_id": "cd-2"}),
    (released.EraseNote, {"v": 1, "user": "cd-1", "asked": 1.5, "due": [4.5]}),
    (released.AskRecord, {"run_id": "r", "finalize": True, "stream": False}),
    (released.FilesRecord, {"files": ["/mnt/user-data/outputs/a.md"]}),
]


@pytest.mark.parametrize(("shape", "stored"), VERSION_1)
def test_a_version_1_record_opens_whole(shape, stored):
    record = records.read(shape, {records.MAIN: stored})
    fields = msgspec.structs.asdict(record) if isinstance(record, msgspec.Struct) else record
    opened = json.loads(
        msgspec.json.encode(fields).replace(b',"estimated_tokens":0', b"").replace(b',"tool":null', b"")
    )
    assert {name: opened[name] for name in stored} == stored


def test_a_key_and_a_handle_lead_to_the_thread_that_they_always_did():
    locator = keys.locator_of("notes")
    assert keys.Handle.read("h1_0b57e72b9779842dec55d8a6_run-1") == keys.Handle(locator, "run-1")
    assert keys.thread_of("cosmonapse.dev.deerflow", "", locator) == "cd-a9b1dd444359a086023fa6dd63a6f8d7"


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(GatewayError, match="upgrade"):
        records.read(records.ThreadRecord, {"cosmo_deerflow": VERSION_1[0][1] | {"v": 2}})
