"""Runs our operator or the real kube-scheduler, both unthrottled, and watches what they bind."""

import asyncio
import re
import time

import psutil
import yaml

from vgpu_api.client import paths
from vgpu_cli.local.processes import VGPU

OURS, THEIRS = "vgpu", "default-scheduler"
QPS = 5000
TIMED = {"labelSelector": "timed"}


def start(cluster, scheduler, checkout=None):
    """With a `checkout`, our operator runs from that one, such as an earlier release."""
    environment = {"KUBECONFIG": str(cluster.plane.kubeconfig)}
    if checkout:
        folders = "api", "cli", "nodeagent", "operator", "protos"
        environment["PYTHONPATH"] = ":".join(str(checkout / folder) for folder in folders)
    command = [*VGPU, "operator", f"--kube-qps={QPS}", f"--kube-burst={QPS}"]
    if scheduler == THEIRS:
        connection = {"kubeconfig": str(cluster.plane.kubeconfig), "qps": QPS, "burst": QPS}
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": connection,
            "leaderElection": {"leaderElect": False},
        }
        (file := cluster.folder / "scheduler.yaml").write_text(yaml.dump(settings))
        command = [cluster.plane.programs / "kube-scheduler", f"--config={file}", "--secure-port=0"]
    cluster.processes.start(scheduler, command, environment)
    return psutil.Process(cluster.processes.running[scheduler].pid)


def server_cpu_s(cluster):
    """Of the API server and etcd."""
    running = cluster.plane.processes.running.values()
    return sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in running)


async def bind_times(kube, count, watching):
    """By the number in each timed pod's name.

    It watches in protobuf: the server then shares its encoding with kube-scheduler, not with us.
    """
    params = TIMED | {"watch": "true", "resourceVersion": "0", "fieldSelector": "spec.nodeName!="}
    headers = {"Accept": "application/vnd.kubernetes.protobuf;stream=watch"}
    times = {}
    while len(times) < count:
        async with (
            kube.session() as session,
            session.get(kube.server + paths.PODS, params=params, headers=headers) as response,
        ):
            watching.set()
            try:
                while len(times) < count:
                    size = int.from_bytes(await response.content.readexactly(4))
                    name = re.search(rb"pod-(\d+)", await response.content.readexactly(size))
                    times.setdefault(int(name[1]), time.monotonic())
            except asyncio.IncompleteReadError:
                print("the server closed the watch, so some binds are seen late", flush=True)
    return times


async def clear(cluster):
    """Removes the timed pods, and all events."""
    for path, params in (paths.pods("default"), TIMED), (paths.events("default"), None):
        now = {"gracePeriodSeconds": 0}
        await cluster.kube.request("DELETE", path, now, params=params, timeout_s=120)
