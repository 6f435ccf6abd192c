"""Keeps each VGPUQueue's status, which is what `kubectl get vgpuqueues` prints."""

import collections
from collections.abc import Mapping
from typing import Any

from vgpu_api.client import paths
from vgpu_api.client.events import Event, Subject
from vgpu_api.k8s.policies import VGPUQueue
from vgpu_operator.core.model import queue_tree
from vgpu_operator.core.model.queue_tree import Queue
from vgpu_operator.core.view import View
from vgpu_operator.writing.outbox import Outbox

_OF_POOLS = ("pools", "poolUse")


def report(view: View, queues: Mapping[str, VGPUQueue], outbox: Outbox) -> None:
    if not queues:
        return
    for name, status in summaries(view).items():
        if name in queues and queues[name].status != status:
            gone = dict.fromkeys(queues[name].status.keys() & _OF_POOLS)
            outbox.patch_status(f"{paths.VGPUQUEUES}/{name}/status", gone | status)
            if status["reason"] and status["reason"] != queues[name].status.get("reason"):
                subject = Subject.of("VGPUQueue", queues[name])
                outbox.warn(
                    Event(subject, "InvalidQueue", f"It admits nothing: {status['reason']}.")
                )


def summaries(view: View) -> dict[str, dict[str, Any]]:
    """Returns the status of each queue, by name."""
    tree, waiting = view.queues, collections.Counter[str]()
    for leaf, count in collections.Counter(map(view.queue_of, view.waiting_pods())).items():
        for queue in tree.path(leaf):
            waiting[queue.name] += count
    return {
        name: {
            **_amounts(view.used_by(name), queue.guaranteed_in_all, queue.limit),
            **_of_pools(view, queue),
            "waiting": waiting[name],
            "valid": str(tree.is_valid(name)),
            "reason": tree.problems.get(name, ""),
        }
        for name, queue in tree.declared.items()
    }


def _of_pools(view: View, queue: Queue) -> dict[str, Any]:
    shares = view.shares_of(queue)
    if not any(shares):  # Then its totals say it all.
        return {}
    pools = [{"name": pool, **_amounts(*share)} for pool, share in shares.items()]
    use = (f"{each['name']}={each['used']}/{each['guaranteed']}" for each in pools if each["name"])
    return {"pools": pools, "poolUse": ",".join(use)}


def _amounts(used: int, guaranteed: int, limit: int | None) -> dict[str, str]:
    return {
        "used": queue_tree.gpus(used),
        "guaranteed": queue_tree.gpus(guaranteed),
        "limit": "none" if limit is None else queue_tree.gpus(limit),
    }
