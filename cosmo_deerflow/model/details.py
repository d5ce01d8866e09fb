"""The details of tool calls, cut to a size that any signal, chunk or record can hold."""

import json

from cosmo_deerflow.model.json_object import Json

MAX_DETAIL_CHARS = 4000


def clipped(text: str, limit: int = MAX_DETAIL_CHARS) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def brief(args: Json, limit: int = MAX_DETAIL_CHARS) -> Json:
    """A tool's arguments, with long ones cut: `write_file` carries a whole report."""
    encoded = {key: v if isinstance(v, str) else json.dumps(v, default=str) for key, v in args.items()}
    if sum(len(key) + len(text) for key, text in encoded.items()) <= limit:
        return args
    kept = list(encoded.items())[:20]
    share = limit // (len(kept) + 1)
    return {clipped(key, 80): args[key] if len(text) <= share else clipped(text, share) for key, text in kept}
