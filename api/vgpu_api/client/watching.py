"""List-and-watch that also reports the deletions that it missed."""

import asyncio
import contextlib
import logging
import operator
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from vgpu_api.client import listing
from vgpu_api.client.failures import Failure, KubeError, retry_forever
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Object
from vgpu_api.process import tasks

T = TypeVar("T", bound=Object)

log = logging.getLogger(__name__)

BY_NAME: Callable[[Object], str] = operator.attrgetter("key")
BY_UID: Callable[[Object], str] = operator.attrgetter("metadata.uid")

# The server ends a watch after this long, so a longer silence means a dead connection.
_WATCH_S = 50
_LOOK_AGAIN_S = 5


class _Event(msgspec.Struct):
    """One line of a watch's stream."""

    type: str
    object: msgspec.Raw


_EVENTS = msgspec.json.Decoder(_Event)


class Watch(Generic[T]):
    """A list-and-watch of one kind of object.

    It calls `on_change` with each new state of an object, and `on_gone` with its key at the end.
    """

    def __init__(
        self,
        kube: Kube,
        path: str,
        kind: type[T],
        *,
        on_change: Callable[[T], object],
        on_gone: Callable[[str], object],
        fields: str = "",
        labels: str = "",
        key: Callable[[Object], str] = BY_NAME,
        starts_from_cache: bool = False,
    ) -> None:
        """A first listing from the cache is quick, and may lag as the watch itself does."""
        self.synced = asyncio.Event()
        self.listings = 0
        self._kube = kube
        self._path = path
        self._decoder = msgspec.json.Decoder(kind)
        self._on_change = on_change
        self._on_gone = on_gone
        selectors = {"fieldSelector": fields, "labelSelector": labels}
        self._params = {name: selector for name, selector in selectors.items() if selector}
        self._key = key
        self._known: set[str] = set()
        self._version = ""
        self._not_older_than = listing.ANY_VERSION if starts_from_cache else listing.NEWEST
        self._advanced = asyncio.Event()
        self._outdated = asyncio.Event()
        self._next_listing = asyncio.Event()

    async def run(self) -> None:
        while True:
            self._outdated.clear()
            listed, self._next_listing = self._next_listing, asyncio.Event()
            await retry_forever(self.load, f"list {self._path}")
            listed.set()
            self.synced.set()
            await tasks.race(self._watch(), self._outdated.wait())

    def relist(self, version: str = listing.NEWEST) -> asyncio.Event:
        """Asks for a new listing. `version` is the cluster's, if the caller has just learnt it.

        The event that it returns is set once all that happened before this call has been reported.
        """
        self._not_older_than = listing.NEWEST if self._outdated.is_set() else version
        self._outdated.set()
        return self._next_listing

    async def reaches(self, version: str, *, within_s: float) -> bool:
        """Waits until every change up to this version has been reported."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while int(self._version or 0) < int(version):
                    await tasks.wait_for(self._advanced, None)
                return True
        return False

    def expect(self, key: str, *, since_listing: int) -> None:
        """Declares that an object exists, so that its end is reported even if it is never seen.

        `since_listing` is what `listings` was before the object can have come to exist.
        """
        self._known.add(key)
        if since_listing != self.listings:  # That listing may have come after its end.
            self.relist()

    async def load(self) -> None:
        """Lists the objects once. Do not call it while `run` is running."""
        self.listings += 1
        missing = set(self._known)
        version, self._not_older_than = self._not_older_than, listing.NEWEST
        async for page in listing.pages(self._kube, self._path, msgspec.Raw, self._params, version):
            missing -= {self._changed(item) for item in page.items or ()}
        for key in missing:
            self._gone(key)
        self._advance_to(page.metadata.resource_version)

    async def _watch(self) -> None:
        """Returns when only a new listing can catch up."""
        pauses = tasks.backoff(longest_s=2)
        while True:
            try:
                if not await self._read_stream():
                    return
                pauses = tasks.backoff(longest_s=2)
                await asyncio.sleep(next(pauses))
            except KubeError as error:
                log.debug("watch of %s broke: %s", self._path, error)
                await asyncio.sleep(max(next(pauses), error.retry_after_s))
                if error.failure not in (Failure.NO_ANSWER, Failure.BUSY):
                    return

    async def _read_stream(self) -> bool:
        """Reports events until the stream ends, and returns whether the watch can be resumed."""
        params = self._params | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(_WATCH_S),
        }
        stream = self._kube.lines(self._path, params, silence_s=_WATCH_S + 10)
        async with contextlib.aclosing(stream):
            async for line in stream:
                event = _EVENTS.decode(line)
                if event.type == "ERROR":
                    return False
                header = msgspec.json.decode(event.object, type=Object)
                if event.type == "DELETED":
                    self._gone(self._key(header))
                elif event.type != "BOOKMARK":
                    self._changed(event.object)
                self._advance_to(header.metadata.resource_version)
        return True

    def _advance_to(self, version: str) -> None:
        self._version = version
        self._advanced.set()

    def _changed(self, raw: msgspec.Raw) -> str:
        try:
            item = self._decoder.decode(raw)
        except msgspec.ValidationError as error:
            header = msgspec.json.decode(raw, type=Object)
            log.warning("ignoring %s in %s: %s", header.key, self._path, error)
            return self._key(header)
        key = self._key(item)
        self._known.add(key)
        try:
            self._on_change(item)
        except Exception:  # One odd object must not end the watch of all the others.
            log.exception("cannot handle %s in %s", item.key, self._path)
        return key

    def _gone(self, key: str) -> None:
        self._known.discard(key)
        self._on_gone(key)


class Store(Watch[T]):
    """A watch that keeps the objects."""

    def __init__(
        self,
        kube: Kube,
        path: str,
        kind: type[T],
        *,
        into: dict[str, T] | None = None,
        notify: Callable[[], object] = lambda: None,
        fields: str = "",
        labels: str = "",
        key: Callable[[Object], str] = BY_NAME,
    ) -> None:
        self.items: dict[str, T] = {} if into is None else into

        def store(item: T) -> None:
            self.items[key(item)] = item
            notify()

        def drop(gone: str) -> None:
            self.items.pop(gone, None)
            notify()

        super().__init__(
            kube, path, kind, on_change=store, on_gone=drop, fields=fields, labels=labels, key=key
        )


class OptionalWatch(Watch[T]):
    """A watch of a kind that a cluster may lack, or may not let us read. It keeps looking."""

    _failure: Failure | None = None

    async def load(self) -> None:
        before, self._failure = self._failure, None
        try:
            await super().load()
        except KubeError as error:
            if error.failure not in (Failure.NOT_FOUND, Failure.REFUSED):
                raise
            self._failure = error.failure
            if error.failure is not before:
                log.info("going on without %s: %s", self._path, error)
            if error.failure is Failure.NOT_FOUND:
                for key in list(self._known):
                    self._gone(key)

    async def _watch(self) -> None:
        await (asyncio.sleep(_LOOK_AGAIN_S) if self._failure else super()._watch())


class OptionalStore(Store[T], OptionalWatch[T]):
    """An optional watch that keeps the objects."""
