"""One line on standard error for each event, as text or as JSON."""

import logging
import re
from datetime import UTC, datetime

import msgspec

log = logging.getLogger("ortserve")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class LogStyle(msgspec.Struct, frozen=True):
    level: str = "info"
    json: bool = False


class _Formatter(logging.Formatter):
    def __init__(self, style: LogStyle, process: str) -> None:
        super().__init__()
        self._json = style.json
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        # Escaped, so that a client's text can neither forge a line nor drive a terminal.
        message = record.getMessage().encode(errors="backslashreplace").decode()
        request_id = getattr(record, "request_id", None)
        traceback = self.formatException(record.exc_info) if record.exc_info else None
        if self._json:
            fields = {
                "time": time,
                "level": record.levelname.lower(),
                "process": self._process,
                "message": message,
                "request_id": request_id,
                "traceback": traceback,
            }
            return msgspec.json.encode({k: v for k, v in fields.items() if v}).decode()
        line = f"{time} {record.levelname:<7} {self._process}: {message}"
        if request_id:
            line += f" (request {request_id})"
        lines = [line, *(traceback or "").splitlines()]
        return "\n    ".join(_CONTROL.sub(lambda m: repr(m[0])[1:-1], text) for text in lines)


def configure_logging(style: LogStyle, process: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style, process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    log.setLevel(style.level.upper())
