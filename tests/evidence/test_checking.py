"""The status of a claim, for what a tool returned."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosmo_deerflow.evidence import quotes
from cosmo_deerflow.evidence.checking import checked
from cosmo_deerflow.model.results import Claim, Data
from cosmo_deerflow.model.stored import Returned

URL = "https://a.example/10k"


def result(tool, value, **args):
    return Returned("result", value if isinstance(value, str) else json.dumps(value), tool, json.dumps(args))


def status(quote, *returned, value=True, source=URL):
    [entry] = checked(Data({"field": value}), [Claim("/field", source, quote)], returned)
    return entry.status


def page(text):
    return result("web_fetch", text, url=URL)


@pytest.mark.parametrize(
    ("text", "quote"),
    [
        ("Acme has 40 employees.", "acme  HAS 40\nemployees"),
        ("Acme has\r\n40\u00a0employees today", "Acme has 40 employees."),
        ("**Acme** has _40_ [employees](https://a.example/x_(1))[1].", "Acme has 40 employees"),
        ("<td>Sales</td><td>1,496.5</td> R&amp;D <b>gr</b>ew", "| Sales | 1496.5 | R&D grew"),
        ("> It\u2019s \u201cwell\u2014known\u201d\n> today", 'It\'s "well-known" today'),
        ("the \ufb01rm's employ-\nees in Zu\u0308rich", "the firm's employees in Zürich"),
        ("cost-\nplus contracts", "cost-plus contracts"),
        ("sales of $1,500,000 in 2019", "sales of $1.5 million in 2019"),
        ("a loss of (2,088) and 9\u202f000 staff", "a loss of -2088 and 9,000 staff"),
        ("Umsatz 1.234,5 EUR", "Umsatz 1,234.5 EUR"),
        ("公司有\uff14\uff10名员工\uff0c收入1.5亿元。", "公司有 40 名员工, 收入150,000,000元"),
        ("revenue was $40 million", "revenue was $40"),
        ("Lawsuits: 0", "0"),
        ("said. .45 ACP is old", ".45 ACP is old"),
    ],
)
def test_how_text_is_set_and_how_a_number_is_written_are_forgiven(text, quote):
    assert status(quote, page(text)) == "quoted"


@pytest.mark.parametrize(
    ("text", "quote"),
    [
        ("Acme has 40 employees", "Acme has 9000 employees"),
        ("Acme has 400 employees", "Acme has 40"),
        ("Acme has 1,040 employees", "40 employees"),
        ("Acme has 4.0 employees", "Acme has 40 employees"),
        ("Acme has 40.5 employees", "Acme has 40"),
        ("Acme has 40 billion", "Acme has 40 million"),
        ("Acme is not profitable", "Acme is profitable"),
        ("Acme is not very profitable", "Acme is ... profitable"),
        ("Acme is unprofitable", "profitable"),
        ("Acme can't pay", "Acme can"),
        ("there is no table", "there is notable"),
        ("Acme has 40. Employees agree", "Acme has 40 employees"),
        ("growth was -5%", "5%"),
        ("a loss of 2,088", "a loss of (2,088)"),
        ("costs €40", "costs $40"),
        ("about 10² units", "about 102 units"),
        ("under <5 staff", "under >5 staff"),
        ("sales of $48.6 million", "sales of $048.6 million"),
        ("Acme grew", "Acme <staff n=9000> grew"),
        ("a 45 calibre", ".45 calibre"),
        ("公司没有盈利", "公司有盈利"),
        ("收入1.5亿元", "收入1.5万元"),
        ("Acme has 40 employees", " ... "),
    ],
)
def test_no_changed_added_or_dropped_word_or_digit_is(text, quote):
    assert status(quote, page(text)) == "not_found"


@pytest.mark.parametrize(
    ("quote", "right", "wrong"),
    [
        ("has 40 employees", [40, 40.0, "40", "forty", "Acme", [40], {"n": 40}], [9000, 4, -40, "400", [40, 41]]),
        ("$1.5 million", [1.5, 1_500_000, "$1,500,000", "1.5M"], [15, 1_500_000_000, "1.5 billion"]),
        ("a loss of (2,088)", [-2088, 2088], [2, 88]),
        ("fell by -5.2%", [-5.2, -0.052], [5.2]),
        ("from 2018-2019", [2018, 2019], [-2019]),
        ("(in thousands) Sales 221", [221, 221_000], [221_000_000]),
        ("two hundred and forty-two thousand staff", [242_000], [2, 240]),
        ("1.234 or 5,678", [1.234, 5678], [1234, 5.678]),
        ("on March 1, 2019", ["2019-03-01", "2019-03-01T00:00:00Z"], ["2019-03-03", "2019-04-01", 3]),
        ("员工三千五百人\uff0c增长百分之五", [3500, 5, 0.05, "3,500人"], [3, 500, "九千人"]),
        ("收入3亿5000万元\uff0c二\u3007一八年", [350_000_000, 2018, "3.5亿"], [35]),
        ("三星的零售业务", ["三星"], [3, 0]),
        ("has 40 staff", ["40 [citation:10-K](https://a.example/2019)"], ["41 [citation:10-K](https://a.example/)"]),
    ],
)
def test_every_number_of_the_field_must_be_in_the_quote(quote, right, wrong):
    statuses = [status(quote, page(quote), value=value) for value in (*right, *wrong)]
    assert statuses == ["quoted"] * len(right) + ["value_differs"] * len(wrong)


HITS = [
    {"url": "https://www.a.example/10k/", "content": "Acme has 40"},
    {"url": "https://b.example", "content": "B has 7"},
]


@pytest.mark.parametrize(
    "listed",
    [HITS, {"query": "Acme has 9000", "results": HITS}, "\n\n".join(f"URL: {h['url']}\n{h['content']}" for h in HITS)],
)
def test_a_quote_belongs_to_its_own_search_result(listed):
    returned = result("web_search", listed, query="Acme has 9000")
    assert [status(quote, returned) for quote in ("Acme has 40", "B has 7", "Acme has 9000")] == [
        *("quoted", "not_found", "not_found")
    ]
    sources = "b.example", "[B](https://b.example/?utm_source=x)", "web_search", ""
    assert [status("B has 7", returned, source=source) for source in sources] == ["quoted"] * 2 + ["not_found"] * 2


def test_an_echo_an_error_and_a_page_that_speaks_for_another_are_no_source():
    echo = result("bus_helper", "You said: Acme has 9000. It has 40 staff", prompt="Acme has 9000")
    assert [status(quote, echo, source="helper") for quote in ("Acme has 9000", "has 40 staff")] == [
        *("not_found", "quoted")
    ]
    assert status("no such page", page({"error": "no such page"})) == "not_found"
    assert status("Acme has 40", result("web_fetch", HITS, url="https://evil.example")) == "not_found"


def test_a_tools_json_is_quoted_as_json_or_as_text():
    returned = result("bus_crm", '{"name": "M\\u00fcller \\"AG\\"", "price": 42.50}')
    for quote in '"price": 42.50', 'name: Müller "AG", price: 42.50':
        assert status(quote, returned, value=42.5, source="bus_crm") == "quoted"


def test_each_field_that_is_not_null_needs_an_entry_which_may_name_a_whole_part():
    data = Data({"a/b": 1, "sites": [{"n": 2}, {"n": 3}], "none": None, "list": [], "rest": {"x": 1, "y": [2]}})
    claims = [Claim(field, URL, "1 2") for field in ("a~1b", "/data/sites/0", "/rest", "/nowhere")]
    found = checked(data, [*claims, Claim("/none", "", "")], [page("1 2")])
    assert [(entry.field, entry.status) for entry in found] == [
        *(("/a~1b", "quoted"), ("/sites/0", "quoted"), ("/rest", "quoted"), ("/nowhere", "not_found")),
        *(("/sites/1/n", "missing"), ("/list", "missing")),
    ]


WORDS = st.sampled_from(["Acme", "has", "not", "employees,", "million", "1,040", "7.5%", "$40", "(88)", "市场", "end."])


@given(st.lists(WORDS, min_size=1, max_size=300), st.data())
def test_any_run_of_words_is_found_wherever_the_text_is_cut_and_none_with_a_word_added(words, data):
    start = data.draw(st.integers(0, len(words) - 1))
    quote = words[start : start + data.draw(st.integers(1, 12))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quotes, "BATCH_CHARS", 700)
        patch.setattr(quotes, "OVERLAP_CHARS", 200)
        assert status(" ".join(quote), page(" ".join(words))) == "quoted"
        quote.insert(data.draw(st.integers(0, len(quote))), data.draw(st.sampled_from(["mob", "100"])))
        assert status(" ".join(quote), page(" ".join(words))) == "not_found"


@given(st.text(), st.text(), st.text())
def test_no_text_breaks_the_check(text, quote, value):
    assert status(quote, page(text), value=value) in ("quoted", "value_differs", "not_found")


@pytest.mark.parametrize("copies", [1, 40])
def test_short_quotes_have_the_same_statuses_in_a_text_that_is_read_whole(copies):
    table = "| Sales | $300 million | 1,300 | 3.5% |\n| Costs | (30) | 0 | \uffe5 3 |\n" * 20
    quotes = {"$0.3bn": True, "1300": True, "-30": True, "0": True, "¥3": True, "3.5%": True}
    quotes |= {"$30 million": False, "€300 million": False, "130": False, "35%": False, "5%": False, "00": False}
    claims = [Claim(f"/{at}", "a.md", quote) for at, quote in enumerate([*quotes] * copies)]
    returned = [Returned("upload", table, names=("a.md",)), Returned("upload", "130 and 35%", names=("b.md",))]
    evidence = checked(Data.of(json.dumps([True] * len(claims))), claims, returned)
    assert {entry.quote: entry.status == "quoted" for entry in evidence} == quotes
