"""The auditor's check of CPUs, which kube-scheduler gives out too."""

import collections
import time

from tests.soak.records import CPUS


class Rivals:
    """Our pod must fit beside those of which the operator has had time to hear.

    Where neither scheduler could know of the other's pod, the two have met. A real kubelet would
    fail one of them, so each meeting is counted.
    """

    def __init__(self, auditor):
        self.meetings = collections.Counter()
        self._auditor = auditor
        self._bound_at = {}
        self._had_waited = set()

    def see(self, before, pod):
        """For a pod of kube-scheduler."""
        features = self._auditor.features
        features["pods of kube-scheduler"] += before is None
        if pod.is_refused:
            self._had_waited.add(pod.uid)
        if pod.node and pod.uid not in self._bound_at:
            self._bound_at[pod.uid] = time.monotonic()
            features["binds by kube-scheduler"] += 1
            features["binds by kube-scheduler after a refusal"] += pod.uid in self._had_waited
            if CPUS < _cpus_of(self._on(pod.node)) <= CPUS + pod.cpus:
                self._meet([pod])

    def judge(self, pod, sent):
        there = self._on(pod.node)
        if not pod.cpus or _cpus_of(there) <= CPUS:
            return
        new = [p for p in there if p.is_foreign and self._bound_at[p.uid] > sent.heard_until]
        if _cpus_of(there) - _cpus_of(new) > CPUS:
            self._auditor.flag("overbooked", f"with {pod.name}, {pod.node} has too few CPUs")
        elif _cpus_of(there) <= CPUS + pod.cpus:  # Or they had met before this one came.
            self._meet(new)

    def loose_ends(self):
        """Neither a bar nor a turn may keep kube-scheduler from room that nobody else wants."""
        auditor = self._auditor
        for pod in auditor.pods.values():
            if pod.is_foreign and pod.waits:
                kept = [each.owner for each in auditor.fences if each.node == pod.only_on]
                if _cpus_of([pod, *kept, *self._on(pod.only_on)]) <= CPUS:
                    yield f"left waiting: there is room for kube-scheduler's {pod.name}"

    def _on(self, node):
        return [pod for pod in self._auditor.pods.values() if pod.holds and pod.node == node]

    def _meet(self, theirs):
        had_waited = any(pod.uid in self._had_waited for pod in theirs)
        self.meetings["one that had waited" if had_waited else "a new one"] += 1
        self._auditor.note(f"{theirs[0].name} has met one of our pods on {theirs[0].node}")


def _cpus_of(pods):
    return sum(pod.cpus for pod in pods)
