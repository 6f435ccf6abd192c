"""Answers the controllers that wait on a PodGroup, and says which of its fields we ignore."""

from collections.abc import Collection, Sequence

from vgpu_api.client.events import Event, Subject, now
from vgpu_api.k8s.policies import ForeignObject
from vgpu_operator.core.view import View
from vgpu_operator.parsing import conventions
from vgpu_operator.parsing import groups as parse_groups
from vgpu_operator.watch.pod_groups import PodGroups
from vgpu_operator.writing.outbox import Outbox


class PodGroupStatus:
    """Writes to PodGroups, for one term as leader."""

    def __init__(
        self, view: View, kinds: Sequence[PodGroups], schedulers: Collection[str], outbox: Outbox
    ) -> None:
        self._view = view
        self._kinds = kinds
        self._schedulers = schedulers
        self._outbox = outbox
        self._warned: set[str] = set()

    def report(self) -> None:
        found = [(groups, source) for groups in self._kinds for source in groups.items.values()]
        started, in_use = self._view.groups_in_use() if found else ((), ())
        warned = set()
        for groups, source in found:
            self._admit(groups, source)
            key = groups.kind.key(source.metadata.namespace, source.metadata.name)
            if key in in_use and groups.kind == conventions.KUBERNETES.group:
                self._set_condition(groups, source, is_scheduled=key in started)
            if key in in_use and (message := parse_groups.warning(source)):
                warned.add(source.metadata.uid)
                if source.metadata.uid not in self._warned:
                    self._outbox.warn(Event(Subject.of("PodGroup", source), "Unsupported", message))
        self._warned = warned

    def _set_condition(
        self, groups: PodGroups, source: ForeignObject, *, is_scheduled: bool
    ) -> None:
        """Once it is True it stays so, whatever becomes of the pods."""
        is_first_api = groups.base.endswith("/v1alpha2")
        kind = "PodGroupScheduled" if is_first_api else "PodGroupInitiallyScheduled"
        conditions = source.status.get("conditions") or []
        before = next((each.get("status") for each in conditions if each.get("type") == kind), None)
        if before == "True" or (before and not is_scheduled):
            return
        waits = {"status": "False", "reason": "Unschedulable", "message": "Its pods say why."}
        outcome = (
            {"status": "True", "reason": "Scheduled", "message": ""} if is_scheduled else waits
        )
        others = [each for each in conditions if each.get("type") != kind]
        own = {"type": kind, "lastTransitionTime": now(), **outcome}
        self._outbox.patch_status(_status_path(groups, source), {"conditions": [*others, own]})

    def _admit(self, groups: PodGroups, source: ForeignObject) -> None:
        """Some controllers create no pods while a Volcano PodGroup is Pending.

        Where Volcano itself is installed, that is its business, unless we answer to its name.
        """
        is_ours = "volcano" in self._schedulers or "queues" not in groups.neighbours
        is_pending = source.status.get("phase", "Pending") == "Pending"
        if groups.kind == conventions.VOLCANO.group and is_ours and is_pending:
            self._outbox.patch_status(_status_path(groups, source), {"phase": "Inqueue"})


def _status_path(groups: PodGroups, source: ForeignObject) -> str:
    path = f"{groups.base}/namespaces/{source.metadata.namespace}/podgroups/{source.metadata.name}"
    return f"{path}/status" if "podgroups/status" in groups.neighbours else path
