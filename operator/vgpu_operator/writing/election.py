"""Leader election on a Lease, judged by this machine's monotonic clock alone."""

import asyncio
import datetime
import logging
import secrets
import socket
import time
from typing import Any

import msgspec

from vgpu_api import names
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.process import loops, probes, tasks

log = logging.getLogger(__name__)


_LEASE_S = 12  # A standby takes over when the Lease has not changed for this long.
_TRUST_S = 8  # The leader writes for this long after it began a renewal that succeeded.
_RENEW_EVERY_S = 0.5  # `vgpu doctor` waits to see a renewal.
_POLL_EVERY_S = 0.5
_REQUEST_S = 4

Lease = dict[str, Any]


class Election:
    """Wins and keeps the Lease, and permits writes only while this replica surely holds it.

    Its public methods are for the main loop. The private ones run on another thread's loop, so
    that the Lease is renewed while the main loop computes. That thread bids only when `acquire`
    asks it to, so a permit never reaches work that is left over from a lost term.
    """

    def __init__(self, loop: loops.Loop, kube: Kube, hung: probes.Check) -> None:
        """`kube` belongs to `loop`. While `hung` reports a problem, the Lease is left to expire."""
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self.loose_ends = False
        """Whether writes of an earlier term may still be on their way."""
        self.note = ""
        """What the leader says of its writes. A new one keeps this until it publishes its own."""
        self._main_loop = asyncio.get_running_loop()
        self._loop = loop
        self._kube = kube
        self._hung = hung
        self._renewing: asyncio.Task[None] | None = None
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{kube.namespace}/leases"
        self._trusted_until = 0.0
        self._renewed = asyncio.Event()
        self._last_complaint = ""
        self._written: Lease | None = None  # Only while our last try has succeeded.
        self._has_news = asyncio.Event()
        self._published = asyncio.Event()  # Each note has its own.

    async def acquire(self) -> None:
        """Returns once the Lease is ours. Its renewals have then begun."""
        await loops.run_on(self._loop, self._acquire())

    async def hold(self) -> None:
        """Returns once another replica has had the Lease. An outage only suspends `permit`."""
        await loops.run_on(self._loop, self._hold())

    async def permit(self) -> None:
        """Await this right before each write."""
        while not self._trusted:
            self._renewed.clear()
            await self._renewed.wait()

    async def publish(self, note: str) -> None:
        """Returns once the Lease has the note. Whoever takes over reads it."""
        await loops.run_on(self._loop, self._publish(note))

    async def release(self) -> None:
        """Lets a standby take over at once. Call it only when nothing writes any more."""
        await loops.run_on(self._loop, self._release())

    async def _acquire(self) -> None:
        version, unchanged_since, announced = None, time.monotonic(), None
        while True:
            try:
                lease = await self._read()
                if _version_of(lease) != version:
                    version, unchanged_since = _version_of(lease), time.monotonic()
                holder = _holder_of(lease)
                # A deleted Lease is no sign that its last holder has stopped.
                vacant = not holder and (lease is not None or announced is None)
                expired = time.monotonic() - unchanged_since >= _LEASE_S
                if vacant or expired or holder == self.identity:
                    if not vacant:
                        self.loose_ends, self.note = True, _note_of(lease)
                    if await self._claim(lease):
                        self._renewing = asyncio.create_task(self._renew())
                        return
                elif holder != announced:
                    log.info("standing by while %s leads", announced := holder)
            except KubeError as error:
                self._complain(error)
            await asyncio.sleep(_POLL_EVERY_S)

    async def _hold(self) -> None:
        if self._renewing:
            await self._renewing

    async def _publish(self, note: str) -> None:
        self.note = note
        if not (self._written and _note_of(self._written) == note):
            self._published = asyncio.Event()
            self._has_news.set()
            await self._published.wait()

    async def _renew(self) -> None:
        pause_s: float = _RENEW_EVERY_S
        while True:
            await tasks.wait_for(self._has_news, pause_s)
            try:
                lease = self._written or await self._read()
                if _holder_of(lease) != self.identity and (lease or not self._trusted):
                    self._trusted_until = 0
                    return
                pause_s = _RENEW_EVERY_S if await self._claim(lease) else _POLL_EVERY_S
            except KubeError as error:
                self._complain(error)
                pause_s = _POLL_EVERY_S

    async def _release(self) -> None:
        if self._renewing:
            self._renewing.cancel()
            await asyncio.wait([self._renewing])
        self._trusted_until = 0
        if self.loose_ends:  # A vacant Lease says that there are none, so this one must expire.
            return
        try:
            if (lease := await self._read()) and _holder_of(lease) == self.identity:
                lease["spec"]["holderIdentity"] = ""
                await self._request("PUT", f"/{names.LEASE}", lease)
        except KubeError as error:
            self._complain(error)

    @property
    def _trusted(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def _read(self) -> Lease | None:
        try:
            return await self._request("GET", f"/{names.LEASE}")
        except KubeError as error:
            if error.failure is not Failure.NOT_FOUND:
                raise
            return None

    async def _claim(self, lease: Lease | None) -> bool:
        """Takes or renews the Lease, unless the main loop is hung."""
        self._written = None
        if problem := self._hung():
            self._warn_once(problem)
            return False
        began = time.monotonic()
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = (lease or {}).get("spec", {})
        if _holder_of(lease) != self.identity:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": _LEASE_S,
            "renewTime": now,
        }
        metadata: dict[str, Any] = lease["metadata"] if lease else {"name": names.LEASE}
        metadata.setdefault("annotations", {})[names.INTENTS] = f"{self.identity} {self.note}"
        method, suffix = ("PUT", f"/{names.LEASE}") if lease else ("POST", "")
        published = self._published  # A note that comes meanwhile must wait for the next write.
        self._written = await self._request(method, suffix, {"metadata": metadata, "spec": spec})
        published.set()
        self._trusted_until = began + _TRUST_S
        self._last_complaint = ""
        self._main_loop.call_soon_threadsafe(self._renewed.set)
        return True

    async def _request(self, method: str, suffix: str, body: Lease | None = None) -> Lease:
        reply = await self._kube.request(method, self._leases + suffix, body, timeout_s=_REQUEST_S)
        return msgspec.json.decode(reply, type=Lease)

    def _complain(self, error: KubeError) -> None:
        if error.failure is not Failure.CONFLICT:
            self._warn_once(str(error))

    def _warn_once(self, why: str) -> None:
        if why != self._last_complaint:
            self._last_complaint = why
            log.warning("cannot use the Lease %s/%s: %s", self._kube.namespace, names.LEASE, why)


def _holder_of(lease: Lease | None) -> str:
    return str((lease or {}).get("spec", {}).get("holderIdentity") or "")


def _note_of(lease: Lease | None) -> str:
    """A holder that writes no notes leaves that of an earlier one in place, so each is signed."""
    annotations = lease["metadata"].get("annotations", {}) if lease else {}
    author, _, note = str(annotations.get(names.INTENTS, "")).partition(" ")
    return note if author == _holder_of(lease) else ""


def _version_of(lease: Lease | None) -> str | None:
    return lease["metadata"]["resourceVersion"] if lease else None
