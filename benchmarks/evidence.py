"""Measures the check of quotes: its mistakes on two public data sets, and its CPU time on 20 MB of text."""

import json
import re
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from random import Random

import click

from cosmo_deerflow.evidence.checking import checked
from cosmo_deerflow.model import json_text
from cosmo_deerflow.model.results import Claim, Data, Evidence
from cosmo_deerflow.model.stored import Returned

URL = "https://example.com/page"
QUOTES, TEXT_BYTES = 500, 20_000_000
_AMOUNT = re.compile(r"[$€£]? *(\()?(-?[0-9][0-9,]*(?:\.[0-9]+)?)\)? *%?")
_SENTENCE = re.compile(r"(?<=[.;]) +(?=[A-Z])|(?<=[。！？])")  # noqa: RUF001


@dataclass(frozen=True)
class Case:
    """A page, a value that people labelled in it, and words of the page that hold the value."""

    page: str
    value: object
    quote: str


def _cases(page: str, lines: list[str], spans: list[str]) -> Iterator[tuple[str, Case]]:
    """A span that is not in the page letter for letter has no known right status, and is left out."""
    for span in dict.fromkeys(span.strip() for span in spans):
        whole = re.compile(rf"(?<![0-9A-Za-z])(?<![0-9][.,]){re.escape(span)}(?![0-9A-Za-z]|[.,][0-9])")
        value: object = span
        if amount := _AMOUNT.fullmatch(span):
            value = Decimal(amount[2].replace(",", "")) * (-1 if amount[1] else 1)
        if span and whole.search(page):
            yield "spans", Case(page, value, span)
            if line := next((line for line in lines if whole.search(line)), None):
                yield "sentences and rows", Case(page, value, line)


def tat_qa(path: Path) -> Iterator[tuple[str, Case]]:
    for entry in json.loads(path.read_text()):
        rows, texts = entry["table"]["table"], [paragraph["text"] for paragraph in entry["paragraphs"]]
        page = "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in rows), *texts])
        lines = [*("  ".join(row) for row in rows), *(line for text in texts for line in _SENTENCE.split(text))]
        spans = [span for asked in entry["questions"] if "span" in asked["answer_type"] for span in asked["answer"]]
        yield from _cases(page, lines, spans)


def cmrc(path: Path) -> Iterator[tuple[str, Case]]:
    for entry in (paragraph for article in json.loads(path.read_text())["data"] for paragraph in article["paragraphs"]):
        spans = [str(answer["text"]) for asked in entry["qas"] for answer in asked["answers"]]
        yield from _cases(entry["context"], _SENTENCE.split(entry["context"]), spans)


def _changed(text: str, page: str, part: str, random: Random) -> str | None:
    """`text` with one digit or word replaced, unless the page happens to have that too."""
    places = list(re.finditer(part, text))
    if not places:
        return None
    place = random.choice(places)
    other = random.choice("0123456789" if place[0].isdigit() else re.findall(part, page))
    changed = text[: place.start()] + other + text[place.end() :]
    return None if _bare(changed) in _bare(page) else changed


def _bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def _with_mistakes(case: Case, random: Random) -> Iterator[tuple[str, Case]]:
    """A model that changes a quote changes its value to match, so these have none to give them away."""
    for name, part in ("a digit changed", "[0-9]"), ("a word changed", "[A-Za-z]{2,}|[\u4e00-\u9fff]"):
        if quote := _changed(case.quote, case.page, part, random):
            yield name, replace(case, value=True, quote=quote)
    value = _changed(str(case.value), case.quote, "[0-9]", random)
    if value and not set(re.findall("[0-9]+", value)) <= set(re.findall("[0-9]+", case.quote)):
        yield "a digit of the value changed", replace(case, value=value if type(case.value) is str else Decimal(value))


def _page(url: str, text: str) -> Returned:
    return Returned("result", text, "web_fetch", json.dumps({"url": url}))


def _check(cases: list[Case], returned: list[Returned], url: str = URL) -> tuple[Evidence, ...]:
    claims = [Claim(f"/{at}", url, case.quote) for at, case in enumerate(cases)]
    return checked(Data.of(json_text.to_text([case.value for case in cases])), claims, returned)


def mistakes(name: str, cases: list[tuple[str, Case]], random: Random, *, shows: bool) -> None:
    counts, wrong = Counter[str](), Counter[str]()
    for kind, case in cases:
        for what, one in [(f"true {kind}", case), *_with_mistakes(case, random)]:
            [entry] = _check([one], [_page(URL, one.page)])
            counts[what] += 1
            if (entry.status == "quoted") != (one is case):
                wrong[what] += 1
                if shows:
                    click.echo(f"{what}: {entry.status} {one.value!r} {one.quote!r}", err=True)
    for what, count in sorted(counts.items(), reverse=True):
        click.echo(f"| {name} | {what.capitalize()} | {count:,} | {wrong[what]} ({wrong[what] / count:.2%}) |")


def speed(name: str, cases: list[Case], random: Random) -> None:
    """One source has all the text, so no quote can pass over any of it. Half of the quotes are not in it."""
    pages = list(dict.fromkeys(case.page for case in cases))
    cases = random.sample(cases, QUOTES)
    cases[::2] = [replace(case, quote=f"{case.quote} 7919") for case in cases[::2]]
    once = "\n\n".join(pages)
    returned = [_page(URL, once * -(-TEXT_BYTES // len(once.encode())))]
    took_s, longest_s = [], 0.0
    for _ in range(5):
        began, checking = time.process_time(), threading.Thread(target=_check, args=[cases, returned])
        checking.start()
        while checking.is_alive():
            slept = time.perf_counter()
            time.sleep(0.002)
            longest_s = max(longest_s, time.perf_counter() - slept)
        took_s.append(time.process_time() - began)
    size = len(returned[0].text.encode()) / 1e6
    click.echo(f"| {name}, {size:.1f} MB | {statistics.median(took_s):.2f} | {longest_s * 1000:.0f} |")


@click.command()
@click.argument("tat_qa_file", type=click.Path(exists=True, path_type=Path))
@click.argument("cmrc_file", type=click.Path(exists=True, path_type=Path))
@click.option("--seed", default=1, show_default=True)
@click.option("--show", is_flag=True, help="Print each mistake.")
def main(tat_qa_file: Path, cmrc_file: Path, seed: int, show: bool) -> None:
    """Takes tatqa_dataset_dev.json and cmrc2018_dev.json, the second in SQuAD's format."""
    sets, random = {"TAT-QA": list(tat_qa(tat_qa_file)), "CMRC 2018": list(cmrc(cmrc_file))}, Random(seed)
    click.echo("| Set | Quotes | Cases | Wrong |\n| --- | --- | --- | --- |")
    for name, cases in sets.items():
        mistakes(name, cases, random, shows=show)
    click.echo(f"\n| {QUOTES} quotes against | CPU, s | Longest wait of another thread, ms |\n| --- | --- | --- |")
    for name, cases in sets.items():
        speed(name, [case for _, case in cases], random)


main()
