"""One line per record, as text for people or as JSON with the record's `extra` fields."""

import logging
import sys

from vgpu_api import text


class _TextFormatter(logging.Formatter):
    """Formats a record as text, with its control characters escaped."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return text.printable(super().formatMessage(record))


def configure(*, as_json: bool, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    if as_json:
        from pythonjsonlogger.msgspec import MsgspecFormatter

        renamed = {"levelname": "level", "timestamp": "time"}
        handler.setFormatter(
            MsgspecFormatter("%(levelname)s %(message)s", timestamp=True, rename_fields=renamed)
        )
    else:
        handler.setFormatter(
            _TextFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
        )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.getLogger("aiohttp").setLevel(logging.WARNING)
