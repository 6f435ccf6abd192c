"""The auditor's checks of who was evicted, and of what that cost their Jobs."""

import collections
import re
import time

from tests.soak.records import IDLE_AFTER_S, MIN_RUNTIME_S, TRACKING, slices_in


class Evictions:
    """Follows the evicted pods, the events that name the rule, and the Jobs.

    Those three watches are not in step.
    """

    def __init__(self, auditor):
        self._auditor = auditor
        self._evicted_at = {}
        self._counted = {}
        """By the UID of a pod, the Job that has counted it as a failure."""
        self._ends = set()
        self._events = collections.deque()

    def see_eviction(self, pod):
        auditor = self._auditor
        self._evicted_at[pod.uid] = time.monotonic()
        auditor.tally["evicted"] += 1
        auditor.features["evictions of another scheduler's pods"] += pod.is_foreign
        auditor.features["evictions of a Job's pods"] += bool(pod.job)
        self._judge_retry(pod.uid)
        least_s = MIN_RUNTIME_S.get(pod.queue)
        if least_s and pod.node and not (pod.is_foreign or pod.gang):
            auditor.features["evictions after a minRuntime"] += 1
            self._judge_age(pod, least_s)

    def see_job(self, kind, body):
        """The Job controller lists each pod there before it counts it."""
        name, status = body["metadata"]["name"], body.get("status", {})
        features = self._auditor.features
        features["Jobs"] += kind == "ADDED"
        for uid in status.get("uncountedTerminatedPods", {}).get("failed", ()):
            if uid not in self._counted:
                self._counted[uid] = name
                features["failures that a Job counted"] += 1
                self._judge_retry(uid)
        for end in {each["type"] for each in status.get("conditions", ())} & {"Complete", "Failed"}:
            features[f"Jobs that became {end}"] += name not in self._ends
            self._ends.add(name)

    def see_event(self, kind, body):
        if kind == "ADDED":
            rule = re.search(r", by (\S+):", body["message"])
            self._events.append((body["involvedObject"]["uid"], rule and rule[1]))
            self._auditor.features[f"evictions by {rule[1]}" if rule else "warnings as idle"] += 1

    def judge_held_room(self, moves):
        """The successor itself may go elsewhere, if that room goes out of service."""
        auditor = self._auditor
        for uid, record in moves.items():
            if moved := auditor.as_bound.get(uid):
                before, after = (
                    {auditor.rules.gpus[each.gpu].pool for each in held["main"]}
                    for held in (moved.slices, slices_in(record))
                )
                if before != after:
                    auditor.flag("wrong move", f"room for {moved.name} is held in another pool")

    def judge_successor(self, pod):
        auditor, moved = self._auditor, self._auditor.as_bound[pod.replaces]
        auditor.features["binds of a moved pod's successor"] += 1
        if (pod.job, pod.index) != (moved.job, moved.index):
            auditor.flag("wrong move", f"{pod.name} is no successor to {moved.name}")
        if moved.uid in auditor.pods and auditor.pods[moved.uid].stays:
            auditor.flag("wrong move", f"{pod.name} succeeds {moved.name}, which still runs")

    def resolve_doubts(self):
        for _ in range(len(self._events)):
            uid, rule = event = self._events.popleft()
            if rule not in (None, "idle", "move"):
                continue
            if (pod := self._auditor.as_bound.get(uid)) is None:
                self._events.append(event)
            elif rule == "move":
                self._judge_move(pod)
            else:
                self._judge_idleness(pod)

    def loose_ends(self):
        for pod in self._auditor.pods.values():
            if pod.job and (pod.stays or pod.waits) and TRACKING not in pod.finalizers:
                yield f"stuck: {pod.name} lacks the finalizer by which its Job counts it"
        for name, node in self._auditor.nodes.items():
            for uid in node.moves:
                yield f"stuck: {name} holds room for the successor of {uid}"

    def _judge_retry(self, uid):
        if uid in self._counted and uid in self._evicted_at:
            job = self._counted[uid]
            self._auditor.flag("lost retry", f"{job} counted the eviction of {uid} as a failure")

    def _judge_age(self, pod, least_s):
        """It counts from the Binding's departure, so the pod was no older than this."""
        until = self._evicted_at.get(pod.uid, time.monotonic())
        if (age_s := until - self._auditor.sent[pod.uid][0].at) < least_s:
            self._auditor.flag("too young", f"{pod.name} was evicted after {age_s:.1f} s")

    def _judge_idleness(self, pod):
        if pod.works or pod.queue not in IDLE_AFTER_S:
            self._auditor.flag("not idle", f"{pod.name} was taken to be idle")
        else:
            self._judge_age(pod, IDLE_AFTER_S[pod.queue])

    def _judge_move(self, pod):
        auditor = self._auditor
        evicted_at = self._evicted_at.get(pod.uid, time.monotonic())
        resized_at = auditor.resizes.first_at.get(pod.uid, evicted_at)
        if not (pod.is_movable and pod.job) or resized_at < evicted_at - auditor.lag_s:
            auditor.flag("wrong move", f"{pod.name} may not be moved")
