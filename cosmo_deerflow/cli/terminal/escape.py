"""Other people's text, made unable to drive a terminal."""

_LINE_ENDS = dict.fromkeys([0x85, 0x2028, 0x2029], "\n")
# C0 and C1 controls, and the overrides that make text read in another order than it has.
_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_TABLE = dict.fromkeys(_CONTROLS, "\ufffd") | _LINE_ENDS | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def escape_controls(text: str) -> str:
    """Replaces each control character, so that a sequence is harmless even if it is split between chunks."""
    return text.translate(_TABLE)


def escape_line(text: str) -> str:
    return " ".join(escape_controls(text).split())
