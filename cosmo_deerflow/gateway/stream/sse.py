"""Bytes to server-sent events.

Lines are split as bytes: DeerFlow's JSON holds raw U+2028 and U+0085, where text splitters break.
"""

import io

from cosmo_deerflow.errors import TooLarge

MAX_FRAME_BYTES = 64 * 1024 * 1024
Frame = tuple[bytes, bytes, bytes]
"""Event, data and id. A heartbeat is a frame with all three empty."""


class FrameReader:
    """Reads one connection. A frame that the connection cuts short is never returned."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []  # of a line
        self._partial_bytes = 0
        self._frame: Frame = b"", b"", b""

    def feed(self, data: bytes) -> list[Frame]:
        if b"\n" not in data:
            self._partial.append(data)
            self._partial_bytes += len(data)
            if self._partial_bytes + len(self._frame[1]) > MAX_FRAME_BYTES:
                raise _too_large()
            return []
        # BytesIO finds line ends with memchr, several times faster than `split`.
        lines = io.BytesIO(data).readlines()
        lines[0] = b"".join([*self._partial, lines[0]])
        self._partial = [] if data.endswith(b"\n") else [lines.pop()]
        self._partial_bytes = sum(map(len, self._partial))
        frames: list[Frame] = []
        event, payload, event_id = self._frame
        for line in lines:
            if line[:5] == b"data:":
                payload += line[5:]  # with its line end, which JSON ignores
            elif line[:6] == b"event:":
                event = line[6:].strip()
            elif line[:3] == b"id:":
                event_id = line[3:].strip()
            elif line in (b"\n", b"\r\n"):
                frames.append((event, payload, event_id))
                event = payload = event_id = b""
        if len(payload) > MAX_FRAME_BYTES:
            raise _too_large()
        self._frame = event, payload, event_id
        return frames


def _too_large() -> TooLarge:
    return TooLarge(f"DeerFlow sent an event of more than {MAX_FRAME_BYTES >> 20} MiB")
