"""The type of a JSON object, as it stands on a wire."""

from pydantic import JsonValue

Json = dict[str, JsonValue]
