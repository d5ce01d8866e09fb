"""Finds quotes in texts, whatever their white space, markup, letter case and way of writing numbers.

Reading a text word by word is slow. So all quotes are first looked for at once in its skeleton, which is its letters
and digits less any that a number may be written with or without. Only the places found there are read,
unless quotes such as `$300` are found all over it: then it is read whole, once for them all.
"""

import html
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, chain

from cosmo_deerflow.evidence import numbers

BATCH_CHARS = 200_000  # no single call holds the GIL for longer than one of these takes
MOST_HITS_IN_A_BLOCK = 8  # on average. To look into more takes longer than to read the block
OVERLAP_CHARS = 10_000  # between the batches of one text

_MARKUP = re.compile(
    r"""</?(?P<tag>[A-Za-z][A-Za-z0-9]{0,12})(?:\s+[\w:-]+=[^<>]{0,500})?\s*/?>
      | \[(?<=[^\s:\[,]\[)\[?\^?\d{1,3}\\?\](?:\]?\([^\s()]{0,500}\))?   # a footnote's mark
      | \]\((?:[^\s()]|\([^\s()]{0,200}\)){0,2000}+(?:[ ]"[^"\n]{0,300}")?\) | !\[
      | &(?P<entity>\#?\w{2,10}); | \\(?:u(?P<code>[0-9a-cA-CeEfF][0-9a-fA-F]{3})|[nrt])""",
    re.VERBOSE,
)
_WITHIN_A_WORD = frozenset({"a", "b", "i", "u", "em", "strong", "span", "mark"})
_BETWEEN_WORDS = frozenset(
    re.findall(
        r"\w+",
        "p br hr div section article blockquote pre code small sub sup img h1 h2 h3 h4 h5 h6 ul ol li dl dt dd "
        "table caption thead tbody tr th td",
    )
)
_LAYOUT = re.compile(r"(?m)^[ \t]*(?:>[ >]*|\+[ ])|(?<=[^\W\d])[*`]+(?=[^\W\d])")
_WRAPPED = re.compile(r"(?<=[^\W\d])-[ \t]*\r?\n[ \t]*(?=[^\W\d])")
_UNSPACED = "\u0e00-\u0eff\u1100-\u11ff\u3040-\u30fa\u3400-\u9fff\U00020000-\U0003ffff"  # each character is a word
_WORD = rf"""[{_UNSPACED}] | (?:[^\W\d_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963]|'(?!s\b)(?<=\w')(?=[a-z]))+
    | [%‰$€£¥₹₩<>≤≥±+()\u0338] | (?P<stop>[.!?。](?:[!?。]|\.(?!\d))*)"""
_READINGS = [re.compile(f"{number} | {_WORD}", re.VERBOSE) for number in (numbers.AS_WRITTEN, numbers.AS_MEANT)]
_APART = re.compile(r" (?<![\d$€£¥₹₩()] )(?![%)])")  # a space that no number spans
_END_STOPS = re.compile(r"^(?: \.)+ | (?:\. )+$")

_BLOCK = re.compile(r"(?s).{1,100}[^\s。]{0,100}")
_NOT_IN_SKELETON = re.compile(
    "[\x80-\xbf\xd7\xf7\u02bc\u0300-\u036f\u2000-\u2bff\u3000-\u3004\u3008-\u303f\u30fb\ufe00-\ufe6f\ufeff"
    "\U0001f000-\U0001faff百千万萬亿億]"
)
_BYTES_NOT_IN_SKELETON = bytes(code for code in range(1, 128) if not chr(code).isalnum() or chr(code) in "0kmnb")
_SCALES_IN_SKELETON = b"trillio", b"illio", b"thousad"


@dataclass(frozen=True, slots=True)
class Passage:
    """A text, and the names of the source that gave it. Words that are also in `sent` may only be an echo."""

    sources: frozenset[str]
    text: str
    sent: str = ""


def plain(text: str) -> str:
    """`text` without tags, link targets, footnote marks and escapes."""
    return _MARKUP.sub(_unmarked, text)


def found(quotes: Sequence[tuple[frozenset[str], str]], passages: Iterable[Passage]) -> set[int]:
    """The places in `quotes` of those that stand in a passage from one of their sources."""
    reader = _Reader()
    wanted = {at: _Quote(sources, plain(text), reader) for at, (sources, text) in enumerate(quotes)}
    waiting = {at: quote for at, quote in wanted.items() if all(map(str.strip, quote.readings))}
    cited, done = frozenset[str]().union(*(sources for sources, _ in quotes)), set[int]()
    for batch in _batches(passage for passage in passages if not cited.isdisjoint(passage.sources)):
        done |= _Batch(batch, reader).search({at: quote for at, quote in waiting.items() if at not in done})
    return done


class _Reader:
    """Reads texts word by word, in each of the _READINGS. A piece that it has met before is not read again."""

    def __init__(self) -> None:
        self._ways = [cache(partial(_spaced_words, reading)) for reading in _READINGS]

    def words(self, text: str) -> list[str]:
        """For each reading, the words with a space before each."""
        pieces = _APART.split(numbers.folded(_LAYOUT.sub("", text)))
        return ["".join(map(way, pieces)) for way in self._ways]

    def read(self, text: str, is_cut_before: bool = False, is_cut_after: bool = False) -> list[str]:
        """The same, with and without the hyphens at the ends of lines. A word at a cut may be half of one."""
        whole = slice(1 + is_cut_before, -1 if is_cut_after else None)
        forms = zip(*map(self.words, {text, _WRAPPED.sub("", text)}), strict=True)
        return ["\n".join(f" {' '.join(form.split(' ')[whole])} " for form in each) for each in forms]


class _Quote:
    def __init__(self, sources: frozenset[str], text: str, reader: _Reader) -> None:
        self.sources = sources
        self.text = text.strip()
        self.skeleton = _skeleton(text.replace("\0", " "))
        self.readings = [_END_STOPS.sub(" ", f"{words} ") for words in reader.words(text)]
        # A small number leaves little in a skeleton, but is written in few ways.
        small = re.findall(r"(?<=[ -])[0-9]{1,3}(?:\.[0-9]+)?(?= )", self.readings[1])[:1]
        self.hint = re.compile("".join(rf"{one.replace('.', '[.,]')}(?![0-9])" for one in small))
        self.signs = {sign for sign in "%$€£¥₹₩" if sign in self.readings[0]}  # a skeleton has none


class _Batch:
    """Passages in blocks of a few lines, and the skeleton of them all."""

    def __init__(self, passages: list[Passage], reader: _Reader) -> None:
        self._blocks: list[str] = []
        self._owners: list[tuple[Passage, range]] = []  # of each block: its passage, and all the blocks of that
        for passage in passages:
            blocks = _BLOCK.findall(plain(passage.text).replace("\0", " "))
            self._owners += [(passage, range(len(self._blocks), len(self._blocks) + len(blocks)))] * len(blocks)
            self._blocks += blocks
        parts = _skeleton(text := "\0".join(self._blocks)).split(b"\0")
        self._has_sign = cache(lambda sign: sign in text or sign in unicodedata.normalize("NFKD", text))
        self._skeleton, self._ends = b"".join(parts), list(accumulate(map(len, parts)))
        self._sources = frozenset[str]().union(*(passage.sources for passage in passages))
        self._read = cache(reader.read)

    def search(self, quotes: dict[int, _Quote]) -> set[int]:
        from ahocorasick_rs import BytesAhoCorasick  # late, since few jobs need it

        quotes = {
            at: quote
            for at, quote in quotes.items()
            if not quote.sources.isdisjoint(self._sources) and all(map(self._has_sign, quote.signs))
        }
        keys, place = [at for at, quote in quotes.items() if quote.skeleton], partial(bisect_right, self._ends)
        hits = BytesAhoCorasick([quotes[at].skeleton for at in keys]).find_matches_as_indexes(self._skeleton, True)
        bare = [at for at, quote in quotes.items() if not quote.skeleton]
        if len(hits) + len(bare) * len(self._blocks) > MOST_HITS_IN_A_BLOCK * len(self._blocks):
            return self._read_whole({at: quotes[at] for at in {*bare, *(keys[hit[0]] for hit in hits)}})
        has, done = cache(lambda at, first, last: self._has(quotes[at], first, last)), set[int]()
        for is_likely in True, False:  # most quotes are letter for letter, and reading a place takes long
            for index, start, end in hits:
                if (at := keys[index]) not in done:
                    first = place(start)
                    if (quotes[at].text in self._blocks[first]) is is_likely and has(at, first, place(end - 1)):
                        done.add(at)
        return done | {at for at in bare if any(has(at, block, block) for block in range(len(self._blocks)))}

    def _read_whole(self, quotes: dict[int, _Quote]) -> set[int]:
        from ahocorasick_rs import AhoCorasick

        keys, done = list(quotes), set[int]()
        finders = [AhoCorasick(each) for each in zip(*(quote.readings for quote in quotes.values()), strict=True)]
        for passage, blocks in dict.fromkeys(self._owners):
            readings = self._read("".join(self._blocks[blocks.start : blocks.stop]))
            hits = (finder.find_matches_as_indexes(text, True) for finder, text in zip(finders, readings, strict=True))
            for at in {keys[index] for index, _, _ in chain.from_iterable(hits)}:
                if not (quotes[at].sources.isdisjoint(passage.sources) or self._is_in(quotes[at], plain(passage.sent))):
                    done.add(at)
        return done

    def _has(self, quote: _Quote, first: int, last: int) -> bool:
        passage, whole = self._owners[first]
        if quote.sources.isdisjoint(passage.sources):
            return False
        start, end = max(first - 1, whole.start), min(last + 2, whole.stop)
        if not quote.hint.search(unicodedata.normalize("NFKD", text := "".join(self._blocks[start:end]))):
            return False
        cuts = start > whole.start, end < whole.stop
        return self._is_in(quote, text, *cuts) and not self._is_in(quote, plain(passage.sent))

    def _is_in(self, quote: _Quote, text: str, *cuts: bool) -> bool:
        return any(map(str.__contains__, self._read(text, *cuts), quote.readings))


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = list[Passage](), 0
    for passage in passages:
        for text in _slices(passage.text):
            batch.append(Passage(passage.sources, text, passage.sent))
            if (size := size + len(text)) >= BATCH_CHARS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _slices(text: str) -> Iterator[str]:
    def edge(at: int) -> int:
        marks = (text.find(mark, at, at + 1000) for mark in ("\n", "。", ". ", " ")) if at else ()
        return next((mark for mark in marks if mark >= 0), at)

    for start in range(0, len(text), BATCH_CHARS):
        yield text[edge(start) : edge(start + BATCH_CHARS + OVERLAP_CHARS)]


def _skeleton(text: str) -> bytes:
    text = text.lower() if text.isascii() else _NOT_IN_SKELETON.sub("", unicodedata.normalize("NFKD", text).casefold())
    skeleton = text.encode().translate(None, _BYTES_NOT_IN_SKELETON)
    for scale in _SCALES_IN_SKELETON:
        skeleton = skeleton.replace(scale, b"")
    return skeleton


def _spaced_words(reading: re.Pattern[str], piece: str) -> str:
    """Words, numbers, signs and the ends of sentences. Other punctuation is left out."""
    words = [""]
    for word in reading.finditer(piece):
        if not word["digits"]:
            words.append("." if word["stop"] else word[0].replace("'", ""))
            continue
        parts = word.groupdict()
        size = numbers.scaled(word) if "scale" in parts and not re.match(r"0\d", word["digits"]) else None
        digits = numbers.digits_of(word) + (parts.get("scale") or "") if size is None else f"{size.normalize():f}"
        sign = "-" if parts["minus"] or parts.get("open") else ""
        words += filter(None, [parts["currency"], sign + digits, parts.get("inner_percent") and "%"])
    return " ".join(words)


def _unmarked(markup: re.Match[str]) -> str:
    if markup["entity"]:
        return html.unescape(markup[0])
    if markup["tag"] and markup["tag"].lower() not in _WITHIN_A_WORD | _BETWEEN_WORDS:
        return markup[0]
    if markup["code"]:
        return chr(int(markup["code"], 16))
    return "" if (markup["tag"] or "").lower() in _WITHIN_A_WORD else " "
