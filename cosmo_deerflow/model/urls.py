"""The http(s) addresses in any text, and a form in which they can be compared. It takes time linear in the text."""

import html
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from html.entities import html5
from urllib.parse import unquote, urlsplit

_INVISIBLE = "\u00ad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe0e\ufe0f\ufeff"
_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# JSON's, at any depth of quoting; Markdown's; HTML's.
_ESCAPE = re.compile(
    r"(?<!\\)\\++(?:u([0-9A-Fa-f]{4})|([/_*()#&~.+!?%=:-]))|&(#\d{1,7}|#[Xx][0-9A-Fa-f]{1,6}|\w{2,10});"
)
# Brackets belong to an address only in pairs, as in `Mercury_(planet)`, `?a[0]=1` and `//[::1]`. Another address is
# part of it as in an archive's path or a redirect's query, and not after a comma or a sentence that has no spaces.
# A match starts at the colon, which is found ten times as quickly as letters of either case.
_TOKEN = re.compile(
    r"""://(?:(?<=(https)://)|(?<=(http)://))(?:\[[0-9a-f:]++\])?+(?:
        (?!(?:[,;|']|[^\x00-\x7f])https?://)[^\s\x00-\x1f\x7f()\[\]{}<>"`\\]
      | \((?!https?://)[^\s()<>"]*+\) | \[[\w-]*+\](?=[=\[]) | \{\w++\})*+""",
    re.IGNORECASE | re.VERBOSE,
)
# Where an address that stands in a sentence most likely ends. Dashes, dots and apostrophes occur inside titles.
_END = re.compile(
    rf"""[^\w!-~{_INVISIBLE}\u0300-\u036f\u0900-\u0e7f\u00b7\u2013\u2019\u30fb] | [\u00b7\u2013\u2019\u30fb](?!\w)
       | [\u00b2\u00b3\u00b9\u2070-\u2079] | \| | \*\* | '[,:] | (?<=[A-Za-z0-9.,;!?])[{_CJK}]""",
    re.VERBOSE,
)
_MAY_END = re.compile(rf"[{_INVISIBLE}]|(?<!_)\([^()]*+\)[.,;:!?]*+$|['\u2019]s$")
_HIDDEN = re.compile(f"[{_INVISIBLE}]")
_PUNCTUATION = ".,;:!?'"
_DELIMITED = {"](": (")", " "), '="': ('"',), '":"': ('"',), '": "': ('"',), "<": (">",)}
_TRACKING = re.compile(r"utm_|(?:gclid|fbclid)=")
# A fragment that is a route names a page of an app. Any other is a place within the page.
_ROUTE = re.compile(r"(?!page=\d|:~:)(?:!|.*[/=])")
MAX_READINGS = 4


@dataclass(frozen=True, slots=True)
class Address:
    """An address at `start` of a text. Where a sentence leaves open how far it goes, it has several `readings`, the
    most likely first."""

    start: int
    readings: tuple[str, ...]


def normal_url(url: str) -> str:
    """`url` less what does not change the page: scheme, `www.`, escapes, anchor, tracking, a last slash or stop."""
    url = _HIDDEN.sub("", url).strip().rstrip(_PUNCTUATION)
    try:
        parts = urlsplit(url)
        port = "" if parts.port in (None, 80, 443) else f":{parts.port}"
    except ValueError:
        return url
    host = (parts.hostname or "").removeprefix("www.")
    if not host.isascii() and len(host) < 256:
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    query = "&".join(pair for pair in parts.query.replace("&amp;", "&").split("&") if not _TRACKING.match(pair))
    route = parts.fragment.partition(":~:")[0].rstrip("/") if _ROUTE.match(parts.fragment) else ""
    rest = f"{parts.path.rstrip('/')}{'?' if query else ''}{query}{'#' if route else ''}{route}"
    return unicodedata.normalize("NFC", unquote(f"https://{host}{port}{rest}"))


def unescaped(text: str) -> str:
    """`text` without the escapes that JSON, Markdown and HTML put into addresses."""
    return _ESCAPE.sub(_unescape, text) if "\\" in text or "&" in text else text


def addresses(text: str) -> Iterator[Address]:
    """Those in `text`, which is `unescaped`."""
    for match in _TOKEN.finditer(text):
        token, at = (match[1] or match[2]) + match[0], match.end()
        start = at - len(token)
        before = text[max(start - 4, 0) : start]
        if any(before.endswith(opener) and text.startswith(closer, at) for opener, closer in _DELIMITED.items()):
            readings = [token]
        else:
            readings = _in_a_sentence(token, before)
        if found := tuple(_HIDDEN.sub("", url) for url in dict.fromkeys(readings) if _has_host(url)):
            yield Address(start, found)


def urls_in(text: str) -> Iterator[str]:
    """Every reading of every address in `text`, normalised."""
    return (normal_url(url) for address in addresses(unescaped(text)) for url in address.readings)


def _in_a_sentence(token: str, before: str) -> list[str]:
    ends = [end.start() for end, _ in zip(_END.finditer(token), range(MAX_READINGS), strict=False)]
    likely = token[: ends[0]] if ends else token
    shorter = [likely[: cut.start()]] if (cut := _MAY_END.search(likely)) else []
    readings = [likely, *shorter, *(token[:end] for end in ends[1:]), token]
    closing = _PUNCTUATION + "*" + (before[-1] if before.endswith(("_", "~")) else "")
    return [url.rstrip(closing) for url in readings]


def _has_host(url: str) -> bool:
    host = url.partition("//")[2][:1]
    return host.isalnum() or host == "["


def _unescape(match: re.Match[str]) -> str:
    if code := match[1]:
        return match[0] if 0xD800 <= int(code, 16) <= 0xDFFF else chr(int(code, 16))
    if name := match[3]:
        return html.unescape(match[0]) if name.startswith("#") else html5.get(f"{name};", match[0])
    return match[2]
