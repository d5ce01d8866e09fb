"""The numbers in English or Chinese text, and the values that each may stand for. Texts are `folded` first."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal

_SCALES = {
    "十": 1,
    **dict.fromkeys(["hundred", "百"], 2),
    **dict.fromkeys(["thousand", "k", "千"], 3),
    **dict.fromkeys(["万", "萬"], 4),
    **dict.fromkeys(["million", "mn", "mm", "m"], 6),
    **dict.fromkeys(["亿", "億"], 8),
    **dict.fromkeys(["billion", "bn", "b"], 9),
    "trillion": 12,
}
_UNITS = "one|two|three|four|five|six|seven|eight|nine"
_TEENS = "ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_WORDS = {
    **{word: at for at, word in enumerate(f"zero|{_UNITS}|{_TEENS}".split("|"))},
    **{word: 10 * at for at, word in enumerate(_TENS.split("|"), 2)},
    **{char: at for at, char in enumerate("零一二三四五六七八九")},
    "nil": 0,
    "\u3007": 0,
    "两": 2,
    "兩": 2,
}
_MONTHS = "jan/uary feb/ruary mar/ch apr/il may/ jun/e jul/y aug/ust sep/tember oct/ober nov/ember dec/ember"
_MONTH = re.compile("|".join(rf"\b({month.replace('/', '(?:')})?)\b" for month in _MONTHS.split()))

_AS_SET = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212\ufe63", "-"),
        **dict.fromkeys("\u2018\u2019\u201b\u2032\u00b4\u02bc", "'"),
        **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ""),
        **{raised: f" {raised}" for raised in "⁰¹²³⁴⁵⁶⁷⁸⁹¼½¾⅓⅔⅛"},  # or 10² would become 102
    }
)
# A thin space stands within a number, and a full-width comma mostly between two.
_SEPARATORS = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))|(\uff0c)(?!\d{3}(?!\d))")

# `1,234` is a thousand and `1.234` is not. A comma is a decimal point only where it cannot group digits.
_GROUPED = r"\d{1,3}(?:(?:,\d\d)*,\d{3}(?:,\d{3})*|(?:'\d{3})+)(?!\d)(?:\.\d+)?"
_CONTINENTAL = r"\d{1,3}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}(?!\d))|\d+,\d\d?(?![\d]|[,.]\d)"
_SPACED = r"\d{1,3}(?:[ ]\d{3})+(?!\d)(?:[.,]\d+)?"
_PLAIN = r"\d+(?:\.\d+)?|(?<![\w.)%])\.\d+"
_CURRENCY = "$€£¥₹₩"
# A dash after a word, a number or a date joins a range or a name.
_MINUS = rf"(?<![a-z\d%)\-年月日])-(?=[{_CURRENCY}]?\.?\d)"
_SCALE = r"[ -]?(?:thousand|million|billion|trillion|bn|mn)(?![a-z])|(?:mm|[kmb])(?![a-z\d])"
_CHINESE_SCALE = r"[ ]?[百千万萬亿億]+(?:\d+[千万萬])*(?:\d{4}(?![\d年]))?"
AS_WRITTEN = rf"(?P<minus>{_MINUS})?(?P<currency>[{_CURRENCY}])?(?P<digits>{_GROUPED}|{_CONTINENTAL}|{_PLAIN})"
"""A number, with its sign."""
AS_MEANT = rf"""(?P<open>\([ ]?)?(?P<minus>{_MINUS})?(?:(?P<currency>[{_CURRENCY}])[ ]?)?
    (?P<digits>{_SPACED}|{_GROUPED}|{_CONTINENTAL}|{_PLAIN})(?P<scale>{_SCALE}|{_CHINESE_SCALE})?
    (?(open)(?P<inner_percent>[ ]?%)?[ ]?\)(?P<outer_scale>{_SCALE})?)"""
"""The same with its scale word, with spaces between its groups, and with brackets for a minus."""

_SMALL = rf"(?:(?:{_TENS})(?:[ -](?:{_UNITS}))?|{_TEENS}|{_UNITS})\b"
_HUNDREDS = rf"{_SMALL}(?: hundred(?:(?: and)? {_SMALL})?)?"
_DIGITS = "零\u3007一二两兩三四五六七八九十百千"
# A lone numeral is a part of many words, as in 零售 and 三星. It is a number before a measure word, or at an end.
_MEASURES = (
    "个個位名家人次年月日天号號种種条條件项項部张張座所间間台架艘辆輛只隻元岁歲倍级級届屆场場期层層章节節集卷首本篇份枚颗"
    "门支队大子女类類代世段块点成周度区省国线轮任款秒米里斤克吨尺寸公小组批处起例站册季科属胜负"
)
_SPELLED = re.compile(
    rf"\b(?:zero|nil|{_HUNDREDS}(?: (?:thousand|million|billion|trillion)(?:(?: and)? {_HUNDREDS})?)*)\b"
    rf"|(?<![\d百千万萬亿億])[{_DIGITS}](?:[{_DIGITS}万萬亿億]+|(?=[{_MEASURES}]|\W|$)|(?<=第.))"
    r"(?:点(?P<decimals>[零一二三四五六七八九]+)(?P<scale>[万萬亿億]*))?"
)
_PART = re.compile(r"\d+|[a-z]+|\w")
_IS_CONTINENTAL = re.compile(rf"{_CONTINENTAL}|.*[ ]\d{{3}},\d+")
_WRITTEN, _MEANT = re.compile(AS_WRITTEN), re.compile(AS_MEANT, re.VERBOSE)
_DATE = re.compile(r"(?<!\d)(\d{4})[-/年](0?[1-9]|1[0-2])(?!\d)[-/月]?")
_MIDNIGHT = re.compile(r"(?<=\d)t00:00(?::00)?(?:z|\+00:00)?")
_PERCENT = re.compile(r" ?(?:%|per ?cent)")
_SAYS_MINUS = re.compile(r"(?:minus |negative |负)\Z")
_TABLE_SCALE = re.compile(r"\bin (?:\S+ )?(thousand|million|billion)s\b|单位: ?\D{0,3}?([百千万亿]+)")


def folded(text: str) -> str:
    """`text` in one letter case, with one form of each character and of white space."""
    text = _SEPARATORS.sub(lambda found: ", " if found[1] else "'", text.translate(_AS_SET))
    return " ".join(unicodedata.normalize("NFKD", text).casefold().split())


def digits_of(number: re.Match[str]) -> str:
    """With no separator but a decimal point."""
    digits = number["digits"]
    if _IS_CONTINENTAL.fullmatch(digits):
        digits = digits.replace(".", "").replace(",", ".")
    return digits.replace(",", "").replace("'", "").replace(" ", "")


def scaled(number: re.Match[str]) -> Decimal | None:
    """The size of a number AS_MEANT, if it has a scale word."""
    scale = number["scale"] or number["outer_scale"]
    return _total([digits_of(number), *_PART.findall(scale)]) if scale else None


def offered(quote: str) -> set[Decimal | str]:
    """Every value that a field could rightly take from a folded `quote`."""
    scales = [_total(["1", *_PART.findall(one[1] or one[2])]) for one in _TABLE_SCALE.finditer(quote)]
    found = {_signed(one, Decimal(digits_of(one))) for one in _WRITTEN.finditer(quote)}
    for one in _MEANT.finditer(quote):
        size = Decimal(digits_of(one))
        sizes = [size, *([whole] if (whole := scaled(one)) else (size * scale for scale in scales))]
        if one["inner_percent"] or _PERCENT.match(quote, one.end()):
            sizes = [size, size / 100]
        found.update(_signed(one, size) for size in sizes)
        if one["open"] or _SAYS_MINUS.search(quote, max(one.start() - 9, 0), one.start()):
            found.update(size.copy_negate() for size in sizes)
    for one in _SPELLED.finditer(quote):
        size = _spelled(one)
        found.add(size / 100 if quote.endswith("百分之", 0, one.start()) else size)
        found.add(-size if quote.endswith("负", 0, one.start()) else size)
    return {*found, *(f"month {month.lastindex}" for month in _MONTH.finditer(quote))}


def stated(text: str) -> Iterator[set[Decimal | str]]:
    """For each number in a field's folded `text`, the values of which its quote must offer one."""
    for date in _DATE.finditer(text):
        yield {Decimal(date[2]), f"month {int(date[2])}"}
    text = _DATE.sub(r"\1, ", _MIDNIGHT.sub("", text))
    for one in _MEANT.finditer(text):
        size = scaled(one) or Decimal(digits_of(one))
        yield {size, size.copy_negate()} if one["open"] else {_signed(one, size)}
    for one in _SPELLED.finditer(text):
        if one[0] not in ("one", "一"):  # mostly an article
            yield {_spelled(one)}


def _signed(number: re.Match[str], size: Decimal) -> Decimal:
    return size.copy_negate() if number["minus"] else size


def _spelled(number: re.Match[str]) -> Decimal:
    parts = [part for part in _PART.findall(number[0].partition("点")[0]) if part != "and"]
    if number[0].isascii() or not _SCALES.keys().isdisjoint(parts):
        whole = _total(parts)
    else:  # a year, digit by digit
        whole = Decimal("".join(str(_WORDS[part]) for part in parts))
    decimals = "".join(str(_WORDS[char]) for char in number["decimals"] or "")
    return _total([f"{whole:f}.{decimals}", *number["scale"]]) if decimals else whole


def _total(parts: Iterable[str]) -> Decimal:
    """A scale word multiplies all that stands before it, back to a larger one."""
    sums: list[tuple[Decimal, int]] = []
    for part in parts:
        if power := _SCALES.get(part, 0):
            smaller = []
            while sums and sums[-1][1] < power:
                smaller.append(sums.pop()[0])
            sums.append((sum(smaller or [Decimal(1)], Decimal()).scaleb(power), power))
        else:
            sums.append((Decimal(_WORDS.get(part, part)), 0))
    return sum((size for size, _ in sums), Decimal())
