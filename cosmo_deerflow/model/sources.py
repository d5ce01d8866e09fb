"""The citations in a text, and URLs in a form that can be compared."""

import re
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

# No part can run past the start of another link, so matching takes linear time.
_LINK = re.compile(
    r"(?<![!\\])\[(?P<title>(?:[^\[\]\n]|\[[^\[\]\n]*+\])*+)\]"
    r"\( ?<?(?P<url>https?://(?:[^\s()<>]|\([^\s()<>]*+\))++)>?(?: \"[^\"\n]*+\")? ?\)",
    re.IGNORECASE,
)
_URL = re.compile(
    r"https?://(?:[^\s()\[\]<>\"`\\\uff0c\u3001\u3002\uff1b\uff08\uff09]|\([^\s()<>]*+\)|\[[^\s()\[\]]*+\])++",
    re.IGNORECASE,
)
_FENCE = re.compile(r"[ \t>]*+(`{3,}+(?!.*`)|~{3,}+)")
_BACKTICKS = re.compile(r"(`+)")
_HEADING = re.compile(r" {0,3}(?:(#{1,6})\s|\*\*(?=[^*]++\*\*:?\s*+$))")
_SOURCES = re.compile(r"[\W\d]*+(?:sources?|references|citations|参考资料|参考文献|参考来源|来源)\W*+", re.IGNORECASE)
_MARK = "citation:"
_TRACKING = re.compile(r"utm_|(?:gclid|fbclid)=")


def normal_url(url: str) -> str:
    """`url` without what does not change the page: scheme, `www.`, escapes, fragment, tracking, a last slash."""
    try:
        parts = urlsplit(url.strip())
        port = "" if parts.port in (None, 80, 443) else f":{parts.port}"
    except ValueError:
        return url
    host = (parts.hostname or "").removeprefix("www.")
    query = "&".join(pair for pair in parts.query.replace("&amp;", "&").split("&") if not _TRACKING.match(pair))
    return unquote(f"https://{host}{port}{parts.path.rstrip('/')}{'?' if query else ''}{query}")


def urls_in(text: str) -> Iterator[str]:
    """Every http(s) URL in plain text or Markdown, normalised."""
    return (normal_url(found.rstrip(".,;:!?*'")) for found in _URL.findall(text))


def citations(text: str) -> list[tuple[str, str]]:
    """The distinct (title, URL) of each `[citation:Title](URL)`, and of each link under a Sources heading."""
    found: dict[str, tuple[str, str]] = {}
    sources_level = 0  # of the Sources heading that the line is under
    for line in _prose(text):
        heading = _HEADING.match(line)
        level = len(heading[1] or "#######") if heading else 7
        if _SOURCES.fullmatch(line):
            sources_level = level
        elif heading and level <= sources_level:
            sources_level = 0
        for link in _LINK.finditer(line):
            title, url = link["title"].strip(), link["url"]
            if title[: len(_MARK)].lower() == _MARK:
                title = title[len(_MARK) :].strip()
            elif not sources_level:
                continue
            found.setdefault(normal_url(url), (title or url, url))
    return list(found.values())


def _prose(text: str) -> Iterator[str]:
    """The lines of Markdown, without fenced code, and with inline code made harmless."""
    fence = ""
    for line in text.removeprefix("\ufeff").splitlines():
        mark = _FENCE.match(line)
        if fence:
            fence = "" if mark and mark[1].startswith(fence) and not line[mark.end() :].strip() else fence
        elif mark:
            fence = mark[1]
        else:
            yield _without_code_links(line) if "`" in line else line


def _without_code_links(line: str) -> str:
    parts = _BACKTICKS.split(line)  # runs of backticks are at the odd places
    last = {parts[at]: at for at in range(1, len(parts), 2)}
    opener = ""
    for at, part in enumerate(parts):
        if at % 2 == 0:
            parts[at] = part.replace("](", "] (") if opener else part
        elif part == opener:
            opener = ""
        elif not opener and last[part] > at:
            opener = part
    return "".join(parts)
