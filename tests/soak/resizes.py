"""The auditor's checks of running pods whose slices change."""

import collections
import time

from tests.soak.records import WORKING_MIB


class Resizes:
    """A slice may change only in its memory, and only to a size that its pod has asked for."""

    def __init__(self, auditor):
        self.first_at = {}
        """By UID, when the pod's slices first changed."""
        self._auditor = auditor
        self._asked = collections.defaultdict(set)

    def see(self, before, pod):
        features = self._auditor.features
        if pod.wanted_mib and pod.wanted_mib != before.wanted_mib:
            self._asked[pod.uid].add(pod.wanted_mib)
            features["resizes asked for"] += 1
        if pod.resize_answer and pod.resize_answer != before.resize_answer:
            features[f"resizes answered with {pod.resize_answer}"] += 1
        if before.node and pod.slices != before.slices:
            self.first_at.setdefault(pod.uid, time.monotonic())
            self._judge(before, pod)

    def loose_ends(self):
        """`at_rest.ungrown` judges the growths that wait."""
        for pod in self._auditor.pods.values():
            if not (pod.stays and pod.wanted_mib):
                continue
            if not self.is_resizable(pod):
                due = {"Invalid"}
            elif (held_mib := pod.slices["main"][0].mib) == pod.wanted_mib:
                due = {"Resized"}
            elif held_mib < pod.wanted_mib:
                due = {"NoCapacity", "Fenced", "OverLimit", "OverQuota", "NeverFits"}
            else:
                due = {"Blocked"} if pod.works and pod.wanted_mib < WORKING_MIB else set()
            if pod.resize_answer not in due:
                yield f"stuck: {pod.name} wants {pod.wanted_mib} MiB, and is {pod.resize_answer}"

    def is_resizable(self, pod):
        return all(each.cores < 100 for each in pod.slices["main"])

    def _judge(self, before, pod):
        auditor, old, new = self._auditor, before.slices["main"], pod.slices.get("main", ())
        due = (
            before.slices | {"main": [each._replace(mib=mib) for each in old]}
            for mib in self._asked[pod.uid]
        )
        if not self.is_resizable(before) or pod.slices not in due:
            auditor.flag("wrong slice", f"the slices of {pod.name} have changed to {pod.slices}")
        elif new[0].mib > old[0].mib:
            auditor.features["growths"] += 1
            auditor.judge_amounts(pod)
        else:
            auditor.features["shrinks"] += 1
            if pod.works and new[0].mib < WORKING_MIB:
                auditor.flag("cut short", f"{pod.name} has shrunk below what it uses")
