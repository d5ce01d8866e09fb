"""The route that downloads a thread's files."""

import mimetypes
import posixpath
import re
from urllib.parse import quote

from aiohttp import web

from .records import USER_DATA
from .wire import STORE, THREAD, Refusal, files_of, flag

WRITE_BYTES = 1 << 20

routes = web.RouteTableDef()


def _find(request: web.Request, path: str) -> bytes:
    root = f"{USER_DATA}/"
    absolute = "/" + path.lstrip("/")
    if not absolute.startswith(root):
        raise Refusal(400, f"Path must start with {USER_DATA}")
    absolute = posixpath.normpath(absolute)
    if (
        not f"{absolute}/".startswith(root)
        or posixpath.basename(absolute) in request.app[STORE].options.forbidden_files
    ):
        raise Refusal(403, "Access denied: path traversal detected")
    folder, name = files_of(request).locate(absolute) or ({}, "")
    if name not in folder:
        raise Refusal(404, f"Artifact not found: {path}")
    return folder[name]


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
