"""Gives each of a model's claims its status, and adds one for each field that has none."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from cosmo_deerflow.errors import one_line
from cosmo_deerflow.evidence import numbers, passages, quotes
from cosmo_deerflow.evidence.pointers import NOWHERE, Path, path_of, pointer_to, value_at
from cosmo_deerflow.model import json_text
from cosmo_deerflow.model.results import Claim, Data, Evidence, EvidenceStatus
from cosmo_deerflow.model.stored import Returned

PROBLEMS_TOLD = 30
_CITATION = re.compile(r"(?i)\[citation:[^\]\n]{0,500}\]|https?://\S+")
_REASONS: dict[EvidenceStatus, str] = {
    "not_found": "no tool returned those very words from that source",
    "value_differs": "a number in the field is not in its quote",
    "missing": "it has no evidence",
}


def checked(data: Data, claims: Sequence[Claim], returned: Sequence[Returned]) -> tuple[Evidence, ...]:
    root, entries, covered = json_text.parse(data.text), list[Evidence](), set[Path]()
    wanted = [(passages.names_of(claim.source), claim.quote) for claim in claims]
    cited = frozenset[str]().union(*(names for names, _ in wanted))
    found = quotes.found(wanted, passages.passages(returned, cited))
    for at, claim in enumerate(claims):
        path = path_of(claim.field, root)
        if (value := value_at(root, path)) is None and not claim.quote.strip():
            continue
        status: EvidenceStatus = "not_found"
        if at in found and value is not NOWHERE:
            status = "quoted" if _has_numbers(claim.quote, value) else "value_differs"
        entries.append(Evidence(pointer_to(path), claim.source, claim.quote, status))
        covered.add(path)
    missing = (path for path, value in _leaves(root, (), covered) if value is not None)
    return (*entries, *(Evidence(pointer_to(path), None, None, "missing") for path in missing))


def problem(evidence: Sequence[Evidence], data: Data) -> str | None:
    """What is not quoted, in words that a model can act on."""
    bad, told = [entry for entry in evidence if entry.status != "quoted"], []
    for entry in bad[:PROBLEMS_TOLD]:
        is_there = value_at(data.value, path_of(entry.field, data.value)) is not NOWHERE
        reason = _REASONS[entry.status] if is_there else "data has no such field"
        told.append(f"{one_line(entry.field or 'the data', 100)} is {entry.status}: {reason}")
    return "; ".join(told + [f"and {len(bad) - len(told)} more"] * (len(bad) > len(told))) or None


def _leaves(value: object, path: Path, skipped: set[Path]) -> Iterator[tuple[Path, object]]:
    if path in skipped:
        return
    if not (value and isinstance(value, dict | list)):
        yield path, value
        return
    for name, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(member, (*path, str(name)), skipped)


def _has_numbers(quote: str, value: object) -> bool:
    offered = numbers.offered(numbers.folded(quotes.plain(quote)))
    for _, leaf in _leaves(value, (), set()):
        if isinstance(leaf, str):
            stated = numbers.stated(numbers.folded(quotes.plain(_CITATION.sub(" ", leaf))))
            if any(offered.isdisjoint(readings) for readings in stated):
                return False
        elif type(leaf) in (int, float, Decimal) and Decimal(str(leaf)) not in offered:
            return False
    return True
