"""The shape in which a model gives its data with evidence."""

from cosmo_deerflow.model import json_text
from cosmo_deerflow.model.requests import Schema
from cosmo_deerflow.model.results import Claim, Data, Misfit
from cosmo_deerflow.schemas import read_data

_NAMES = ("field", "source", "quote")
_CLAIM: Schema = {"type": "object", "properties": {name: {"type": ["string", "null"]} for name in _NAMES}}
_REPLY: Schema = {
    "type": "object",
    "properties": {"data": {}, "evidence": {"type": "array", "items": _CLAIM | {"required": list(_NAMES)}}},
    "required": ["data", "evidence"],
}


async def read_with_claims(schema: Schema, answer: str) -> tuple[Data | Misfit, tuple[Claim, ...]]:
    """The caller's schema is checked by itself, since its references count from its root. Bare data has no claims."""
    if isinstance(reply := await read_data(_REPLY, answer), Misfit):
        is_bare = '"evidence"' not in answer and '"data"' not in answer
        return await read_data(schema, answer) if is_bare else reply, ()
    parts = json_text.parse(reply.text)
    claims = (Claim(*(entry[name] or "" for name in _NAMES)) for entry in parts["evidence"])
    return await read_data(schema, json_text.to_text(parts["data"])), tuple(dict.fromkeys(claims))
