"""Keeps each VGPUQueue's status, which is what `kubectl get vgpuqueues` prints."""

import collections
from collections.abc import Mapping
from typing import Any

from vgpu_api.client import paths
from vgpu_api.client.events import Event, Subject
from vgpu_api.k8s.policies import VGPUQueue
from vgpu_operator.core.model import queue_tree
from vgpu_operator.core.view import View
from vgpu_operator.writing.outbox import Outbox


def report(view: View, queues: Mapping[str, VGPUQueue], outbox: Outbox) -> None:
    if not queues:
        return
    for name, status in summaries(view).items():
        if name in queues and queues[name].status != status:
            outbox.patch_status(f"{paths.VGPUQUEUES}/{name}/status", status)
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
            "used": queue_tree.gpus(view.used_by(name)),
            "guaranteed": queue_tree.gpus(queue.guaranteed),
            "limit": "none" if queue.limit is None else queue_tree.gpus(queue.limit),
            "waiting": waiting[name],
            "valid": str(tree.is_valid(name)),
            "reason": tree.problems.get(name, ""),
        }
        for name, queue in tree.declared.items()
    }
