"""Records how many pods of a gang have succeeded, since Kubernetes may delete them."""

import collections

from vgpu_api import names, progress
from vgpu_api.client import paths
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.view import View
from vgpu_operator.writing.outbox import Lane, Outbox


def report(view: View, outbox: Outbox) -> None:
    """The record is on one running pod, and on any other that has an outdated one."""
    for members in view.gangs.values():
        roles = (m.membership.role for m in members.values() if m.state is State.SUCCEEDED)
        succeeded = tuple(sorted(collections.Counter(roles).items()))
        running = [m for m in members.values() if m.state is State.BOUND and m.is_charged]
        for member in [m for m in running if m.gang_succeeded] or running[:1]:
            if member.gang_succeeded != succeeded:
                _write(outbox, member, dict(succeeded))


def _write(outbox: Outbox, member: Allocation, succeeded: dict[str, int]) -> None:
    text = progress.encode(member.uid, succeeded) if succeeded else None
    body = {"metadata": {"uid": member.uid, "annotations": {names.GANG_SUCCEEDED: text}}}

    async def job() -> None:
        await outbox.permit()
        await outbox.kube.patch(f"{paths.pod(member.namespace, member.name)}/status", body)

    outbox.put(Lane.USAGE, (report, member.uid), job)
