"""The time on the API server, which stamps pods. This machine's own clock may be wrong."""

import email.utils
import time

_MOST_LAG_S = 2


class ServerClock:
    """Follows the Date headers of the API server's answers, and a monotonic clock between them."""

    def __init__(self) -> None:
        self._date = ""
        self._offset: float | None = None

    def now(self) -> float:
        """Seconds since the epoch. Only a server that sends no Date leaves us our own clock."""
        return time.time() if self._offset is None else time.monotonic() + self._offset

    def saw(self, date: str) -> None:
        if date == self._date:
            return
        self._date = date
        if (parts := email.utils.parsedate_tz(date)) is None:
            return
        offset = email.utils.mktime_tz(parts) - time.monotonic()
        # A Date is rounded down and takes time to arrive, so the highest offset is the truest.
        # One that is far lower shows that the server's clock was set back.
        if self._offset is None or not 0 < self._offset - offset < _MOST_LAG_S:
            self._offset = offset
