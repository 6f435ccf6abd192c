"""Reservations that come and go during the churn, and the auditor's check of them."""

import asyncio
import datetime
import itertools
import random
import time
from typing import NamedTuple

from tests.soak.records import POOL, Pod
from vgpu_api.client import paths

OWNER = "default"  # No fault deletes this queue.
_BEFORE_THE_END_S = 2  # The operator reads the API server's clock to within a second.


async def churn(kube, seed):
    """Some are deleted while they last, and the others are left to end."""
    dice = random.Random(f"reservations {seed}")
    for name in map("r{}".format, itertools.count()):
        lead_s, lasts_s = dice.choice([0, 8]), dice.randint(8, 16)
        spec = {"queue": OWNER, "gpus": dice.randint(1, 3), "end": _in(lead_s + lasts_s)}
        spec |= {"start": _in(lead_s)} if lead_s else {}
        spec |= {"pool": POOL, "gpus": 1} if dice.random() < 0.3 else {}
        body = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUReservation"}
        await kube.post(paths.VGPURESERVATIONS, body | {"metadata": {"name": name}, "spec": spec})
        await asyncio.sleep(lead_s + lasts_s * dice.uniform(0.7, 1.2))
        if dice.random() < 0.4:
            await kube.request("DELETE", f"{paths.VGPURESERVATIONS}/{name}")


def _in(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))


class _Suspect(NamedTuple):
    """Another queue's pod, which was bound to a GPU that an active reservation listed."""

    pod: Pod
    reservation: str
    at: float


class Reservations:
    """Follows each reservation's status, and sees that no stranger lands on its GPUs."""

    def __init__(self, auditor):
        self._auditor = auditor
        self._latest = {}
        self._made_at = {}
        self._suspects = []

    def see(self, kind, body):
        name, state = body["metadata"]["name"], _state(body)
        self._made_at.setdefault(name, time.monotonic())
        if state and state != _state(self._latest.get(name, {})) and kind != "DELETED":
            self._auditor.features[f"reservations that became {state}"] += 1
        self._latest[name] = body
        if kind == "DELETED":
            del self._latest[name]

    def judge(self, pod):
        held = {each.gpu for slices in pod.slices.values() for each in slices}
        for name, body in self._latest.items():
            end = datetime.datetime.fromisoformat(body["spec"]["end"]).timestamp()
            if _state(body) != "Active" or time.time() > end - _BEFORE_THE_END_S:
                continue
            if held & {gpu for node in body["status"]["nodes"] for gpu in node["gpus"]}:
                self._auditor.features["binds to a reserved GPU"] += 1
                if pod.queue != OWNER:
                    self._suspects.append(_Suspect(pod, name, time.monotonic()))

    def resolve_doubts(self):
        """Our watches are not in step, so a deletion or a node's trouble can show a little late.

        A reservation that has to leave a troubled node does so before its status says it.
        """
        auditor, lag_s = self._auditor, self._auditor.lag_s
        while self._suspects and time.monotonic() > self._suspects[0].at + lag_s:
            pod, name, _ = self._suspects.pop(0)
            is_troubled = auditor.nodes[pod.node].troubled_at > self._made_at[name] - lag_s
            if not is_troubled and name in self._latest:
                auditor.flag("reserved", f"{pod.name} has a GPU of the reservation {name}")

    def loose_ends(self):
        """Once they are over, the checks for free room show whether any of it has leaked."""
        for name, body in self._latest.items():
            if _state(body) != "Ended":
                yield f"stuck: the reservation {name} is {_state(body) or 'not reviewed'}"
        for suspect in self._suspects:
            yield f"in doubt: the GPU of {suspect.pod.name}"


def _state(body):
    return body.get("status", {}).get("state", "")
