"""The auditor's verdict on each pod that a kubelet fails at admission."""

import collections
import math
import time

from tests.soak.nodes import REBOOTED, STOPPED

# The agent stopped these in time, but no outage explains them.
_NEAR_MISSES = ("would overcommit", "will not guess", "went to", "gets no slice: annotation")
_RECONNECTED_S = 10  # After the API server is back, every watch is open again within this time.


class Failures:
    """A failed admission is a violation, unless an outage that nobody could know of explains it."""

    def __init__(self, auditor):
        self.unforeseeable = collections.Counter()
        """By the cause of the outage."""
        self.residents = 0
        """The pods that had run until a reboot. The kubelet fails those of every device plugin."""
        self.api_down_until = -math.inf
        self._auditor = auditor

    def judge(self, pod, sent, *, had_run):
        """`sent` is the Binding that landed."""
        outages = self._auditor.nodes[pod.node].outages
        if any(words in pod.message for words in _NEAR_MISSES):
            self._auditor.flag("refused", f"{pod.name}: {pod.message}")
        elif had_run and any(each.cause == REBOOTED and each.began > sent.at for each in outages):
            self.residents += 1
        elif not had_run and (found := [each for each in outages if self._excuses(each, sent)]):
            is_late = sent.at > found[-1].evident + self._auditor.lag_s
            self.unforeseeable[found[-1].cause + (", with its watches cut" if is_late else "")] += 1
        else:
            story = self._story(sent, outages)
            self._auditor.flag("failed", f"{pod.name} on {pod.node}, {story}: {pod.message}")

    def _excuses(self, outage, sent):
        """An agent that is stopped must close its node first, if it can reach the API server."""
        if outage.cause == STOPPED and outage.began > self.api_down_until + _RECONNECTED_S:
            return False
        return sent.heard_until < outage.evident

    def _story(self, sent, outages):
        story = f"whose Binding was sent {time.monotonic() - sent.at:.1f} s ago"
        if outages:
            began, evident = sent.at - outages[-1].began, sent.at - outages[-1].evident
            story += f", {began:.1f} s after the last outage and {evident:.1f} s after its evidence"
        return story
