"""Routes for uploads and artifact downloads."""

import mimetypes
import posixpath
import re
from urllib.parse import quote

from aiohttp import web

from .store import HOME, USER_DATA, Json, now
from .wire import STORE, THREAD, Refusal, flag, invalid, reply

MAX_FILES = 10
MAX_FILE_BYTES = 50 << 20
MAX_TOTAL_BYTES = 100 << 20
MAX_NAME_BYTES = 255
WRITE_BYTES = 1 << 20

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


def _entry(thread_id: str, name: str, size: int, **known: object) -> Json:
    unset = ("extension", "modified", "original_filename")
    markdown = ("markdown_file", "markdown_path", "markdown_virtual_path", "markdown_artifact_url")
    return {
        "filename": name,
        "size": size,
        "path": f"{HOME}/threads/{thread_id}/user-data/uploads/{name}",
        "virtual_path": f"{USER_DATA}/uploads/{name}",
        "artifact_url": f"/api/threads/{thread_id}/artifacts{USER_DATA}/uploads/{quote(name, safe='')}",
        **dict.fromkeys(unset + markdown),
        **known,
    }


@routes.post(f"{THREAD}/uploads")
async def upload(request: web.Request) -> web.Response:
    thread_id = request.match_info["thread_id"]
    files = await _files(request)
    if not files:
        raise invalid("missing", ["body", "files"], "Field required")
    if len(files) > MAX_FILES:
        raise Refusal(413, f"Too many files: maximum is {MAX_FILES}")
    kept: dict[str, bytes] = {}
    entries = []
    for path, content in files:
        name = original = posixpath.basename(path.rstrip("/"))
        if name in ("", ".", "..") or "\\" in name or len(name.encode()) > MAX_NAME_BYTES:
            continue  # DeerFlow drops these and still reports success.
        stem, extension = posixpath.splitext(name)
        copies = 0
        while name in kept:
            copies += 1
            name = f"{stem}_{copies}{extension}"
        kept[name] = content
        if len(content) > MAX_FILE_BYTES:
            raise Refusal(413, f"File too large: {name}")
        if sum(map(len, kept.values())) > MAX_TOTAL_BYTES:
            raise Refusal(413, "Total upload size too large")
        entries.append(_entry(thread_id, name, len(content), original_filename=original if copies else None))
    request.app[STORE].uploads(thread_id).update(kept)
    message = f"Successfully uploaded {len(entries)} file(s)"
    return reply({"success": True, "files": entries, "message": message, "skipped_files": []})


@routes.get(f"{THREAD}/uploads/list")
async def list_uploads(request: web.Request) -> web.Response:
    thread_id = request.match_info["thread_id"]
    entries = [
        _entry(thread_id, name, len(data), extension=posixpath.splitext(name)[1], modified=now().timestamp())
        for name, data in sorted(request.app[STORE].uploads(thread_id).items())
    ]
    return reply({"files": entries, "count": len(entries)})


@routes.get(f"{THREAD}/uploads/limits")
async def limits(request: web.Request) -> web.Response:
    return reply({"max_files": MAX_FILES, "max_file_size": MAX_FILE_BYTES, "max_total_size": MAX_TOTAL_BYTES})


def _find(request: web.Request, path: str) -> bytes:
    store, thread_id = request.app[STORE], request.match_info["thread_id"]
    root = f"{USER_DATA}/"
    absolute = "/" + path.lstrip("/")
    if not absolute.startswith(root):
        raise Refusal(400, f"Path must start with {USER_DATA}")
    absolute = posixpath.normpath(absolute)
    if not f"{absolute}/".startswith(root):
        raise Refusal(403, "Access denied: path traversal detected")
    folder, _, name = absolute.removeprefix(root).partition("/")
    thread = store.threads.get(thread_id)
    folders = {"uploads": store.uploads(thread_id), "outputs": thread.outputs if thread else {}}
    content = folders.get(folder, {}).get(name)
    if content is None:
        raise Refusal(404, f"Artifact not found: {path}")
    return content


def _span(header: str, size: int) -> tuple[int, int]:
    asked = re.fullmatch(r"bytes=(\d*)-(\d*)", header)
    if not asked or not any(asked.groups()):
        raise web.HTTPBadRequest(text="Malformed range header.")
    first, last = asked.groups()
    start = int(first) if first else max(size - int(last), 0)
    stop = min(int(last) + 1, size) if first and last else size
    if start >= size:
        raise web.HTTPRequestRangeNotSatisfiable(text="", headers={"Content-Range": f"bytes */{size}"})
    if start >= stop:
        raise web.HTTPBadRequest(text="Malformed range header.")
    return start, stop


@routes.get(THREAD + "/artifacts/{path:.+}")
async def artifact(request: web.Request) -> web.StreamResponse:
    path = request.match_info["path"]
    content = _find(request, path)
    # Python knows Markdown only from 3.12, or from the system's tables.
    kind = "text/markdown" if path.endswith(".md") else mimetypes.guess_type(path)[0]
    kind = kind or "application/octet-stream"
    is_text, download = kind.startswith("text/"), flag(request, "download")
    if is_text and not download and request.app[STORE].version == "2.0":
        try:  # 2.0 reads such a file in text mode.
            return web.Response(text=re.sub(r"\r\n?", "\n", content.decode()), content_type=kind)
        except UnicodeDecodeError:
            raise web.HTTPInternalServerError(text="Internal Server Error") from None
    name = quote(posixpath.basename(path))
    headers = {
        "Content-Type": f"{kind}; charset=utf-8" if is_text else kind,
        "Content-Disposition": f"{'attachment' if download else 'inline'}; filename*=UTF-8''{name}",
        "Accept-Ranges": "bytes",
        # Bytes cache their hash, so a large file read in many ranges is hashed once.
        "ETag": f'"{hash(content) % 2**64:016x}{len(content):016x}"',
    }
    start, stop = 0, len(content)
    if "Range" in request.headers and request.headers.get("If-Range") in (None, headers["ETag"]):
        start, stop = _span(request.headers["Range"], len(content))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
    response = web.StreamResponse(status=206 if "Content-Range" in headers else 200, headers=headers)
    response.content_length = stop - start
    await response.prepare(request)
    if request.method == "GET":
        for offset in range(start, stop, WRITE_BYTES):
            await response.write(content[offset : min(offset + WRITE_BYTES, stop)])
    return response
