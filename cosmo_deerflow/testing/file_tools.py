"""The sandbox's file tools, on a thread's three folders."""

import posixpath
import re
from fnmatch import fnmatchcase

from .records import USER_DATA, Files, JsonDict, Version
from .tool_output import ToolOutput

MAX_READ_CHARS = 50_000
MAX_WRITE_BYTES = 80 << 10
LISTED_DEPTH = 2


class FileTools:
    """The file tools of one agent."""

    def __init__(self, version: Version, files: Files) -> None:
        self._version = version
        self._files = files
        self._read: dict[str, bytes] = {}

    def use(self, tool: str, args: JsonDict, written: bytes | None) -> ToolOutput:
        path = posixpath.normpath(args["path"])
        located = self._files.locate(path)
        if located is None:
            return ToolOutput(f"Error: Permission denied: {args['path']}")
        folder, name = located
        if tool in ("ls", "glob", "grep"):
            prefix = f"{name}/" if name else ""
            below = {n.removeprefix(prefix): data for n, data in sorted(folder.items()) if n.startswith(prefix)}
            return ToolOutput(_list(path, below) if tool == "ls" else _search(tool, path, below, args["pattern"]))
        old = folder.get(name)
        if old is None and tool != "write_file":
            return ToolOutput(f"Error: File not found: {path}")
        if tool == "read_file":
            self._read[path] = folder[name]
            return ToolOutput(_excerpt(path, folder[name], args))
        if self._version == "2.1" and written is None and old not in (None, self._read.get(path)):
            return ToolOutput(f"Error: {tool} blocked — {path} already exists. Read it first.", is_error=True)
        if tool == "str_replace":
            target, replacement = _encode(args["old_str"]), _encode(args["new_str"])
            if target not in folder[name]:
                return ToolOutput(f"Error: String to replace not found in file: {path}")
            folder[name] = folder[name].replace(target, replacement, -1 if args.get("replace_all") else 1)
        elif args.get("append"):
            folder[name] = (old or b"") + _encode(args["content"])
        elif written is None and len(_encode(args["content"])) > MAX_WRITE_BYTES:
            return ToolOutput(f"Error: write_file content exceeds the {MAX_WRITE_BYTES}-byte single-call limit.")
        else:
            folder[name] = _encode(args["content"]) if written is None else written
        return ToolOutput("OK")


def present(paths: list[object]) -> ToolOutput:
    """DeerFlow checks where the files are, and not that they exist."""
    normal = [posixpath.normpath(str(path)) for path in paths]
    if outside := [path for path in normal if not path.startswith(f"{USER_DATA}/outputs/")]:
        return ToolOutput(f"Error: Only files in {USER_DATA}/outputs can be presented: {outside[0]}")
    return ToolOutput("Successfully presented files", state={"artifacts": normal})


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")


def _list(path: str, files: dict[str, bytes]) -> str:
    entries = set()
    for parts in (name.split("/") for name in files):
        for depth in range(1, min(len(parts), LISTED_DEPTH) + 1):
            entries.add("/".join([path, *parts[:depth]]) + ("/" if depth < len(parts) else ""))
    return "\n".join(sorted(entries)) or "(empty)"


def _search(tool: str, path: str, files: dict[str, bytes], pattern: str) -> str:
    if tool == "glob":
        names = [name for name in files if fnmatchcase(name, pattern.removeprefix("**/"))]
        listing = [f"{n}. {path}/{name}" for n, name in enumerate(names, 1)]
        if not listing:
            return f"No files matched under {path}"
        return "\n".join([f"Found {len(listing)} paths under {path}", *listing])
    try:
        wanted = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        return f"Error: Invalid regex pattern: {error}"
    hits = [
        f"{path}/{name}:{number}: {line}"
        for name, data in files.items()
        for number, line in enumerate(data.decode(errors="replace").splitlines(), 1)
        if wanted.search(line)
    ]
    return "\n".join([f"Found {len(hits)} matches under {path}", *hits]) if hits else f"No matches found under {path}"


def _excerpt(path: str, content: bytes, args: JsonDict) -> str:
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return f"Error: cannot read {path} as text"
    first, last = args.get("start_line"), args.get("end_line")
    if isinstance(first, int) and isinstance(last, int):
        text = "\n".join(text.splitlines()[first - 1 : last])
    return text[:MAX_READ_CHARS] or "(empty)"
