"""Request parsing and replies in FastAPI's shapes, shared by the routes."""

import json
from contextvars import ContextVar
from typing import TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from .eventlog import encode
from .records import SAFE_ID, Files, JsonDict, Thread, User
from .store import Store

STORE = web.AppKey("store", Store)
USER: ContextVar[User] = ContextVar("user")
"""The sender of the request in hand. Public routes have none."""
THREAD = "/api/threads/{thread_id}"

Model = TypeVar("Model", bound=BaseModel)


class Refusal(Exception):
    """An error that ends a request with `{"detail": ...}`."""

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
    if not SAFE_ID.fullmatch(thread_id):
        message = f"String should match pattern '^{SAFE_ID.pattern}$'"
        raise invalid("string_pattern_mismatch", [where, "thread_id"], message, thread_id)


async def json_body(request: web.Request) -> JsonDict:
    try:
        body = json.loads(await request.read())
    except ValueError:
        raise invalid("json_invalid", ["body"], "JSON decode error") from None
    if not isinstance(body, dict):
        raise invalid("model_attributes_type", ["body"], "Input should be a valid dictionary", body)
    return body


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


def files_of(request: web.Request) -> Files:
    """2.0 ignores the owner here, so an owner's uploads land where its runs cannot read them."""
    return request.app[STORE].files[USER.get().user_id, request.match_info["thread_id"]]
