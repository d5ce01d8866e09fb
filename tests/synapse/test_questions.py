import pytest
from jsonschema import Draft202012Validator

from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.files import distinct_names
from cosmo_deerflow.model.questions import FormField, Question

SIZES = Question("How many?", options=("2", "4", "Eight"))
FORM = Question(
    "Trip?",
    fields=(
        FormField("city", "Home town", required=True),
        FormField("days", "Days", "number"),
        FormField("cabin", "Cabin", "select", options=("economy", "business")),
        FormField("meals", "Meals", "multi_select", options=("lunch", "dinner")),
        FormField("pet", "Pet", "checkbox"),
        FormField("start", "Start", "date"),
    ),
)


@pytest.mark.parametrize("question", [Question("Why?", "Because."), SIZES, FORM])
def test_a_marker_holds_its_question_and_a_valid_schema(question):
    marker = {"question": question.question, "context": questions.structure(question)}
    Draft202012Validator.check_schema(marker["context"]["response_schema"])
    assert questions.from_payload(marker) == question


def test_another_neurons_context_is_read_as_far_as_it_fits():
    payload = {"question": "Which?", "context": {"options": [1, "b"], "fields": 7, "other": 1}}
    assert questions.from_payload(payload) == Question("Which?", options=("1", "b"))


@pytest.mark.parametrize(
    ("reply", "numbered", "answer"),
    [("2", True, "4"), ("2", False, "2"), (" 3.\r\n", True, "Eight"), ("eight", True, "Eight"), ("9", True, "9")],
)
def test_a_number_picks_an_option(reply, numbered, answer):
    assert questions.read_answer(SIZES, reply, numbered=numbered) == answer


@pytest.mark.parametrize(
    "reply",
    [
        '{"city": "Oslo: west", "days": 3, "cabin": "business", "meals": ["lunch", "dinner"], "pet": false}',
        "city: Oslo: west\ndays: 3\ncabin: business\nmeals: lunch, dinner\npet: no",
        "\ufeffHOME TOWN: Oslo: west\r\n\r\n- Days: 3\r\nCabin: 2\r\nmeals: 1,Dinner\r\npet: N\r\nstart:\r\n",
    ],
)
def test_a_form_reads_the_same_however_it_is_typed(reply):
    assert questions.read_answer(FORM, reply) == {
        "city": "Oslo: west",
        "days": 3,
        "cabin": "business",
        "meals": ["lunch", "dinner"],
        "pet": False,
    }


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("days: 3", '"city" is a required'),
        ("city: Oslo\ndays: many", 'days: "many"'),
        ("city: Oslo\ncabin: first", 'cabin: "first"'),
        ("city: Oslo\nstart: 01/02/2027", "start:"),
        ("city: Oslo\ncity: Rome", "twice"),
        ("cty: Oslo\ndays: 3", "names no field"),
        ({"city": "Oslo", "town": 1}, "town"),
        ('{"city": ', "not valid JSON"),
        ("  ", "empty"),
    ],
)
def test_an_answer_that_does_not_fit_names_the_cause(reply, cause):
    with pytest.raises(BadInput, match=cause):
        questions.read_answer(FORM, reply)


def test_a_megabyte_of_spaces_in_a_form_is_read():
    assert questions.read_answer(FORM, "city: Oslo\n" + " " * (1 << 20)) == {"city": "Oslo"}


def test_a_form_may_be_answered_in_prose():
    assert questions.read_answer(FORM, "You choose.") == "You choose."


def test_file_names_are_made_distinct_in_any_letter_case():
    assert distinct_names(["a.txt", "A.txt", "a_1.txt"], ["a.TXT"]) == ["a_1.txt", "A_2.txt", "a_1_1.txt"]
    assert [len(name.encode()) for name in distinct_names(["数" * 85] * 2)] == [255, 254]


def test_another_neurons_option_with_a_label_is_shown_by_it():
    context = {"options": [{"label": "Red", "description": "warm"}, "Blue"]}
    assert questions.from_payload({"question": "Which?", "context": context}).options == ("Red", "Blue")
