"""Bytes to server-sent events.

Lines are split as bytes: DeerFlow's JSON holds raw U+2028 and U+0085, where text splitters break.
"""

from cosmo_deerflow.errors import TooLarge

MAX_FRAME_BYTES = 64 * 1024 * 1024
Frame = tuple[bytes, bytes, bytes]
"""Event, data and id. A heartbeat is a frame with all three empty."""


class FrameReader:
    """Reads one connection. A frame that the connection cuts short is never returned."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        searched = max(len(self._partial) - 1, 0)
        self._partial += data.replace(b"\r", b"")  # JSON escapes CR, so a raw one is a line end
        end = self._partial.rfind(b"\n\n", searched)
        if end < 0:
            if len(self._partial) > MAX_FRAME_BYTES:
                raise TooLarge(f"DeerFlow sent an event of more than {MAX_FRAME_BYTES >> 20} MiB")
            return []
        lines = bytes(self._partial[: end + 1]).split(b"\n")
        del self._partial[: end + 2]
        frames: list[Frame] = []
        event = payload = event_id = b""
        for line in lines:
            if line.startswith(b"data:"):
                payload = payload + b"\n" + line[5:] if payload else line[5:]
            elif not line:
                frames.append((event, payload, event_id))
                event = payload = event_id = b""
            elif line.startswith(b"event:"):
                event = line[6:].strip()
            elif line.startswith(b"id:"):
                event_id = line[3:].strip()
        return frames
