"""The table of open questions."""

from cosmo_deerflow.synapse.open_questions import OpenQuestions
from tests.harness.callers import until


def table_of(*questions, **options):
    """Each question is its name and its size. The first letter of the name is its owner."""
    abandoned = []
    table = OpenQuestions(abandoned.append, **options)
    for name, size in questions:
        table.add(name, name, owner=name[0], size=size)
    return table, abandoned


def test_past_the_count_the_owner_with_the_most_loses_its_oldest(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.synapse.open_questions.MAX_OPEN_QUESTIONS", 3)
    table, abandoned = table_of(("a1", 9), ("b1", 0), ("b2", 0), ("c1", 0))
    assert (table.values(), abandoned) == (["a1", "b2", "c1"], ["b1"])


def test_past_the_size_the_owner_who_holds_the_most_loses_its_oldest():
    table, abandoned = table_of(("a1", 1), ("a2", 1), ("a3", 1), ("b1", 3), ("b2", 3), ("c1", 2), max_size=10)
    assert (table.values(), abandoned) == (["a1", "a2", "a3", "b2", "c1"], ["b1"])


def test_a_question_that_is_too_large_alone_gives_way_itself():
    table, abandoned = table_of(("a1", 1), ("b1", 11), max_size=10)
    assert (table.values(), abandoned) == (["a1"], ["b1"])


def test_what_a_question_no_longer_holds_is_free_for_others():
    table, abandoned = table_of(("a1", 5), ("a2", 5), max_size=10)
    assert (table.remove("a1"), table.remove("a1")) == ("a1", None)
    table.resize("a2", 0)
    table.add("a3", "a3", owner="a", size=10)
    assert (table.values(), abandoned) == (["a2", "a3"], [])


async def test_only_an_unanswered_question_expires():
    table, abandoned = table_of()
    table.add("call", "answered", timeout_s=0)
    table.remove("call")
    table.add("call", "asked next")
    table.add("other", "unanswered", timeout_s=0.01)
    await until(lambda: abandoned)
    assert (table.values(), abandoned) == (["asked next"], ["unanswered"])
