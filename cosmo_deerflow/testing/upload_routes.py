"""Routes for uploads."""

import posixpath
import re
from urllib.parse import quote

from aiohttp import web

from .records import HOME, USER_DATA, JsonDict, now
from .wire import STORE, THREAD, USER, Refusal, files_of, invalid, reply

MAX_NAME_BYTES = 255
DOCUMENTS = (".pdf", ".ppt", ".pptx", ".xls", ".xlsx", ".doc", ".docx")

routes = web.RouteTableDef()


async def _files(request: web.Request) -> list[tuple[str, bytes]]:
    # aiohttp's multipart reader tidies file names, and odd names are what tests send here.
    boundary = re.search(r'boundary="?([^";]+)', request.headers.get("Content-Type", ""))
    body = await request.read()
    files = []
    for part in (b"\r\n" + body).split(b"\r\n--" + boundary[1].encode()) if boundary else ():
        head, _, content = part.partition(b"\r\n\r\n")
        name = re.search(rb'; *filename="((?:[^"\\]|\\.)*)"', head)
        if name and re.search(rb'; *name="files"', head):
            files.append((re.sub(rb'\\(["\\])', rb"\1", name[1]).decode(errors="replace"), content))
    return files


def _addresses(thread_id: str, name: str) -> dict[str, str]:
    return {
        "path": f"{HOME}/{USER.get().user_id}/threads/{thread_id}/user-data/uploads/{name}",
        "virtual_path": f"{USER_DATA}/uploads/{name}",
        "artifact_url": f"/api/threads/{thread_id}/artifacts{USER_DATA}/uploads/{quote(name, safe='')}",
    }


def _entry(thread_id: str, name: str, size: int, **known: object) -> JsonDict:
    unset = ("extension", "modified", "original_filename")
    markdown = ("markdown_file", "markdown_path", "markdown_virtual_path", "markdown_artifact_url")
    return {"filename": name, "size": size, **_addresses(thread_id, name), **dict.fromkeys(unset + markdown), **known}


def _claim(name: str, taken: set[str]) -> str:
    stem, extension = posixpath.splitext(name)
    copies = 0
    while name in taken:
        copies += 1
        name = f"{stem}_{copies}{extension}"
    taken.add(name)
    return name


@routes.post(f"{THREAD}/uploads")
async def upload(request: web.Request) -> web.Response:
    """Names are made unique within the request only: a later one overwrites."""
    options, thread_id = request.app[STORE].options, request.match_info["thread_id"]
    files = await _files(request)
    if not files:
        raise invalid("missing", ["body", "files"], "Field required")
    if len(files) > options.max_files:
        raise Refusal(413, f"Too many files: maximum is {options.max_files}")
    kept: dict[str, bytes] = {}
    taken: set[str] = set()
    entries: list[JsonDict] = []
    for path, content in files:
        original = posixpath.basename(path.rstrip("/"))
        if original in ("", ".", "..") or "\\" in original or len(original.encode()) > MAX_NAME_BYTES:
            continue  # DeerFlow drops these and still reports success.
        name = _claim(original, taken)
        kept[name] = content
        entries.append(_entry(thread_id, name, len(content), original_filename=None if name == original else original))
        if len(content) > options.max_file_bytes:
            raise Refusal(413, f"File too large: {name}")
        if sum(entry["size"] for entry in entries) > options.max_upload_bytes:
            raise Refusal(413, "Total upload size too large")
        stem, extension = posixpath.splitext(name)
        if options.convert_documents and extension.lower() in DOCUMENTS:
            # 2.0 writes even over a file of the same request.
            markdown = _claim(f"{stem}.md", taken) if options.version == "2.1" else f"{stem}.md"
            kept[markdown] = f"Converted from {name}\n".encode()
            entries[-1] |= {f"markdown_{key}": value for key, value in _addresses(thread_id, markdown).items()}
            entries[-1]["markdown_file"] = markdown
    files_of(request).uploads.update(kept)
    message = f"Successfully uploaded {len(entries)} file(s)"
    return reply({"success": True, "files": entries, "message": message, "skipped_files": []})


@routes.delete(THREAD + "/uploads/{filename}")
async def delete_upload(request: web.Request) -> web.Response:
    name = request.match_info["filename"]
    if files_of(request).uploads.pop(name, None) is None:
        raise Refusal(404, f"File not found: {name}")
    return reply({"success": True, "message": f"Deleted {name}"})


@routes.get(f"{THREAD}/uploads/list")
async def list_uploads(request: web.Request) -> web.Response:
    thread_id = request.match_info["thread_id"]
    entries = [
        _entry(thread_id, name, len(data), extension=posixpath.splitext(name)[1], modified=now().timestamp())
        for name, data in sorted(files_of(request).uploads.items())
    ]
    return reply({"files": entries, "count": len(entries)})


@routes.get(f"{THREAD}/uploads/limits")
async def limits(request: web.Request) -> web.Response:
    options = request.app[STORE].options
    sizes = {"max_file_size": options.max_file_bytes, "max_total_size": options.max_upload_bytes}
    return reply({"max_files": options.max_files, **sizes})
