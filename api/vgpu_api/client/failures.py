"""Says what a failed call to the API server means, and calls again where that can help."""

import asyncio
import enum
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from vgpu_api.process import tasks

log = logging.getLogger(__name__)

T = TypeVar("T")


class Failure(enum.Enum):
    """The kind of a failed call. Every failed call is of exactly one kind."""

    NO_ANSWER = enum.auto()
    SERVER_ERROR = enum.auto()
    WEBHOOK_DOWN = enum.auto()  # An admission webhook that had to be asked did not answer.
    BUSY = enum.auto()  # The server is overloaded, or our credentials are being renewed.
    NOT_FOUND = enum.auto()
    CONFLICT = enum.auto()
    DISRUPTION_BUDGET = enum.auto()
    REFUSED = enum.auto()


_UNKNOWN_OUTCOME = (Failure.NO_ANSWER, Failure.SERVER_ERROR)
_RETRYABLE = (*_UNKNOWN_OUTCOME, Failure.WEBHOOK_DOWN, Failure.BUSY)
_BY_STATUS = {
    0: Failure.NO_ANSWER,
    401: Failure.BUSY,
    404: Failure.NOT_FOUND,
    408: Failure.NO_ANSWER,
    409: Failure.CONFLICT,
    429: Failure.BUSY,
}


class KubeError(Exception):
    """A call to the API server that failed. `status` is 0 where no answer came."""

    def __init__(
        self, status: int, message: str, retry_after_s: float = 0, causes: Collection[str] = ()
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s
        self.failure = _classify(status, message, causes)

    @property
    def may_have_landed(self) -> bool:
        """Whether the server may have carried out the request all the same."""
        return self.failure in _UNKNOWN_OUTCOME

    @property
    def retryable(self) -> bool:
        """Whether the same request could succeed in a moment."""
        return self.failure in _RETRYABLE

    @property
    def is_outdated(self) -> bool:
        """Whether the object has changed or gone, which its watch is about to report."""
        return self.failure in (Failure.NOT_FOUND, Failure.CONFLICT)


def _classify(status: int, message: str, causes: Collection[str]) -> Failure:
    # Overload, a disruption budget and a webhook's denial can all come with status 429.
    if "DisruptionBudget" in causes or "more than one PodDisruptionBudget" in message:
        return Failure.DISRUPTION_BUDGET
    if message.startswith("admission webhook"):
        return Failure.REFUSED
    if status >= 500:
        is_webhook = "failed calling webhook" in message
        return Failure.WEBHOOK_DOWN if is_webhook else Failure.SERVER_ERROR
    return _BY_STATUS.get(status, Failure.REFUSED)


def is_retryable(error: KubeError) -> bool:
    return error.retryable


async def retry(
    call: Callable[[], Awaitable[T]], retry_if: Callable[[KubeError], bool] = is_retryable
) -> T:
    """Calls with growing pauses, until the call succeeds or `retry_if` declines its error."""
    pauses = tasks.backoff()
    while True:
        try:
            return await call()
        except KubeError as error:
            if not retry_if(error):
                raise
            await asyncio.sleep(max(next(pauses), error.retry_after_s))


async def retry_forever(call: Callable[[], Awaitable[T]], what: str) -> T:
    """Retries after any error, and logs each."""

    def log_and_go_on(error: KubeError) -> bool:
        log.warning("cannot %s, and will try again: %s", what, error)
        return True

    return await retry(call, log_and_go_on)
