"""DeerFlow's error texts can quote keys and paths of its server. Callers get them without."""

import re

from cosmo_deerflow.errors import one_line

_RULES = [
    (re.compile(r"(?<=://)[^/\s@]+@"), ""),
    (re.compile(r"(://[^\s?'\"]+)\?[^\s'\"]+"), r"\1"),
    (re.compile(r"(?i)\b(bearer|basic)\s+[\w.~+/=-]{8,}"), r"\1 [secret]"),
    (
        re.compile(r"(?i)((?:api[ _-]?key|token|secret|password)(?: provided)?['\"]?\s*[:=]\s*['\"]?)[^\s'\",;]+"),
        r"\1[secret]",
    ),
    (re.compile(r"\b(?:(?:sk|pk|rk|gsk|hf|dfp|xai|tvly)[-_]|AIza|AKIA|eyJ)[\w*.-]{6,}"), "[secret]"),
    # The sandbox's own paths, under /mnt/user-data, mean something to the caller and stay.
    (re.compile(r"(?<![\w:/.])(?!/mnt/user-data/)(?:/[\w.@+~-]+){2,}/?|\b[A-Za-z]:\\[^\s'\"]+"), "[path]"),
]


def scrub(text: str) -> str:
    text = text[:2000]
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return one_line(text, 350)
