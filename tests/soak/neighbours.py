"""The auditor's checks of required affinity, anti-affinity and topology spread.

As in kube-scheduler, a pod is a neighbour once it is assumed. Held room never makes it one.
"""

import collections
import math
import re
import time
from typing import NamedTuple

from tests.soak.records import Pod, Sent

_ASSUMED_FOR_LAGS = 5  # A pod may wait for its turn on a contested node.


class Surroundings(NamedTuple):
    """The other pods, each as (pod, node). At rest, the two lists are the same."""

    sure: list[tuple[Pod, str]]  # The operator must have counted these.
    maybe: list[tuple[Pod, str]]  # It may have counted these.
    nodes: set[str]  # It must have known of these.


def unmet(rules, pod, node, around):
    """Yields each rule that the pod would break on this node."""

    def chosen(term, pods):
        """The domain of each pod that the term selects."""
        return [rules.domain(at, term.key) for other, at in pods if term.selects(other)]

    def here(term):
        return rules.domain(node, term.key)

    if any(here(term) in chosen(term, around.sure) for term in pod.anti_affinity) or any(
        term.selects(pod) and here(term) == rules.domain(at, term.key)
        for other, at in around.sure
        for term in other.anti_affinity
    ):
        yield "anti-affinity"
    for term in pod.affinity:
        is_first = term.selects(pod) and not chosen(term, around.sure)
        if not is_first and here(term) not in chosen(term, around.maybe):
            yield "affinity"
    for term, skew in pod.spreads:
        staying = chosen(term, (each for each in around.sure if not each[0].terminating))
        counts = collections.Counter(chosen(term, around.maybe))
        elsewhere = {rules.domain(each, term.key) for each in around.nodes} - {here(term)}
        fewest = min((counts[domain] for domain in elsewhere), default=math.inf)
        if staying.count(here(term)) + 1 - fewest > skew:
            yield "spread"


class _Doubt(NamedTuple):
    """A bind that the pods on the nodes at that moment do not justify."""

    pod: Pod
    at: float
    heard_until: float
    around: Surroundings


class Neighbours:
    """Judges each bind by the pods that are bound.

    Bindings that are sent together land in any order, and a pod can leave while its neighbour's
    Binding is on its way. So a bind that fails the check is judged again with those pods too.
    """

    def __init__(self, auditor):
        self.logs = tuple
        """Returns the operators' logs."""
        self._auditor = auditor
        self._departures = []
        self._doubts = []

    def left(self, pod):
        self._departures.append((time.monotonic(), pod))

    def judge(self, pod, sent: Sent):
        auditor = self._auditor
        nodes = {name for name, seen in auditor.nodes.items() if seen.is_there(sent.heard_until)}
        bound = [(each, each.node) for each in auditor.pods.values() if each.holds and each != pod]
        around = Surroundings([each for each in bound if each[1] in nodes], bound, nodes)
        auditor.features.update(f"binds with {rule}" for rule in pod.rules)
        if any(unmet(auditor.rules, pod, pod.node, around)):
            self._doubts.append(_Doubt(pod, time.monotonic(), sent.heard_until, around))

    @property
    def doubted(self):
        return [doubt.pod for doubt in self._doubts]

    def resolve_doubts(self):
        auditor, doubts, self._doubts = self._auditor, self._doubts, []
        for doubt in doubts:
            pod, around = doubt.pod, doubt.around._replace(maybe=list(self._possible_places(doubt)))
            if not (broken := list(unmet(auditor.rules, pod, pod.node, around))):
                auditor.features["binds that rest on a pod on its way, or just gone"] += 1
            elif time.monotonic() <= doubt.at + auditor.lag_s:
                self._doubts.append(doubt)
            else:
                around.maybe.extend(self._assumed_in_vain(doubt))
                if any(unmet(auditor.rules, pod, pod.node, around)):
                    auditor.flag(broken[0], f"{pod.name} on {pod.node} breaks this rule")
                else:
                    auditor.features["binds that rest on a pod whose Binding was never sent"] += 1

    def _assumed_in_vain(self, doubt):
        """Such a pod's node has closed, or its room has gone to the other scheduler."""
        auditor = self._auditor
        pods = {pod.uid: pod for at, pod in self._departures if at >= doubt.heard_until}
        pods |= auditor.pods
        assumed = re.findall(r"^assumed (\S+) on (\S+) at (\S+)$", "".join(self.logs()), re.M)
        for uid, node, at in assumed:
            is_recent = doubt.at - _ASSUMED_FOR_LAGS * auditor.lag_s < float(at) < doubt.at
            if is_recent and uid in pods and all(e.node != node for e in auditor.sent.get(uid, ())):
                yield pods[uid], node

    def _possible_places(self, doubt):
        auditor, pods = self._auditor, dict(self._auditor.pods)
        for left_at, pod in reversed(self._departures):
            if left_at < doubt.heard_until:
                break
            pods[pod.uid] = pod
            if not pod.node and left_at < doubt.at:  # It may have been placed, and never sent.
                yield from ((pod, node) for node in auditor.nodes)
        for pod in pods.values():
            if pod.uid != doubt.pod.uid and (pod.holds or not pod.node):
                sent = auditor.sent.get(pod.uid, ())
                nodes = {each.node for each in sent if each.at < doubt.at + auditor.lag_s}
                yield from ((pod, node) for node in nodes)
