"""Request parsing and replies in FastAPI's shapes, shared by the routes."""

import json
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from .eventlog import encode
from .store import THREAD_ID, Store, Thread

STORE = web.AppKey("store", Store)
THREAD = "/api/threads/{thread_id}"

Model = TypeVar("Model", bound=BaseModel)


class Refusal(Exception):
    """Ends a request with `{"detail": ...}`."""

    def __init__(self, status: int, detail: object) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail

    def response(self) -> web.Response:
        return reply({"detail": self.detail}, self.status)


def reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def invalid(kind: str, loc: list[str], message: str, value: object = None) -> Refusal:
    return Refusal(422, [{"type": kind, "loc": loc, "msg": message, "input": value}])


def check_thread_id(thread_id: str, where: str) -> None:
    if not THREAD_ID.fullmatch(thread_id):
        message = f"String should match pattern '^{THREAD_ID.pattern}$'"
        raise invalid("string_pattern_mismatch", [where, "thread_id"], message, thread_id)


async def json_body(request: web.Request) -> Any:
    try:
        return json.loads(await request.read())
    except ValueError:
        raise invalid("json_invalid", ["body"], "JSON decode error") from None


def parse(model: type[Model], body: object) -> Model:
    try:
        return model.model_validate(body)
    except ValidationError as exc:
        errors = json.loads(exc.json(include_url=False))
        raise Refusal(422, [{**error, "loc": ["body", *error["loc"]]} for error in errors]) from None


def flag(request: web.Request, name: str) -> bool:
    return request.query.get(name, "").lower() in ("true", "1", "yes", "on")


def thread_of(request: web.Request) -> Thread:
    thread_id = request.match_info["thread_id"]
    if thread := request.app[STORE].threads.get(thread_id):
        return thread
    raise Refusal(404, f"Thread {thread_id} not found")
