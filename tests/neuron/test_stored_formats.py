"""Version 1 of what users keep: keys, handles and metadata. These values must open in every release."""

import pytest

from cosmo_deerflow.errors import GatewayError
from cosmo_deerflow.model import ids as keys
from cosmo_deerflow.model.questions import FormField, Question
from cosmo_deerflow.model.requests import RunOptions
from cosmo_deerflow.runs import records

CHOICE = {"mode": "pro", "model": None, "assistant": "lead_agent"}
FIELD = {"name": "city", "label": "City", "type": "select", "required": True, "options": ["Oslo"]}
QUESTION = {"question": "Where?", "context": "", "options": [], "fields": [FIELD], "clarification_type": "missing_info"}
VERSION_1 = [
    (records.ThreadRecord, {"v": 1, "locator": "ab" * 12, "conversation": "notes", "made": True}),
    (
        records.RunRecord,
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
    (records.EndRecord, {"checkpoint_id": "1f2", "files": ["/mnt/user-data/outputs/a.md"]}),
    (records.QuestionRecord, {"run_id": "r", "question": QUESTION, "choice": CHOICE}),
    (records.AskRecord, {"run_id": "r", "finalize": True, "stream": False}),
    (records.FilesRecord, {"files": ["/mnt/user-data/outputs/a.md"]}),
]


@pytest.mark.parametrize(("shape", "stored"), VERSION_1)
def test_a_version_1_record_opens_whole(shape, stored):
    assert records.read(shape, {records.MAIN: stored}).model_dump(mode="json", exclude_unset=True) == stored


def test_a_stored_question_is_the_question_that_was_asked():
    record = records.read(records.QuestionRecord, {"cosmo_deerflow_question": VERSION_1[3][1]}, records.QUESTION)
    assert record.question == Question("Where?", fields=(FormField("city", "City", "select", True, ("Oslo",)),))
    assert record.choice == RunOptions("pro", None, "lead_agent")


def test_a_key_and_a_handle_lead_to_the_thread_that_they_always_did():
    locator = keys.locator_of("notes")
    assert keys.Handle.read("h1_0b57e72b9779842dec55d8a6_run-1") == keys.Handle(locator, "run-1")
    assert keys.thread_of("cosmonapse.dev.deerflow", "", locator) == "cd-a9b1dd444359a086023fa6dd63a6f8d7"


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(GatewayError, match="upgrade"):
        records.read(records.ThreadRecord, {"cosmo_deerflow": VERSION_1[0][1] | {"v": 2}})
