"""A real control plane for a benchmark, and the workload that they share."""

import contextlib
import gc
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks import replicas
from tests.support import builders
from tests.support.chart import REPO
from tests.support.cluster import Cluster, in_parallel
from vgpu_api.client.kube import Kube
from vgpu_cli.local.control_plane import ControlPlane

GPU_MIB = 81_400


@contextlib.asynccontextmanager
async def cluster_with(nodes):
    """etcd is in memory, so that the disk is not what is measured."""
    gc.disable()  # A pause of the observer would count against whoever is being timed.
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    plane, cluster = ControlPlane(folder), None
    try:
        await plane.start()
        await plane.apply_crds(REPO / "crds")
        async with Kube.connect(plane.target) as kube:
            cluster = Cluster(plane, kube, folder / "ours")
            await in_parallel(cluster.add_node(f"node-{n}", *[GPU_MIB] * 8) for n in range(nodes))
            yield cluster
    finally:
        if cluster:
            cluster.processes.kill_all()
        plane.processes.kill_all()
        shutil.rmtree(folder)


def mixed_pod(rng, name, scheduler="vgpu", *, timed=True):
    """Nearly every size is different, so that nothing is gained from pods being alike."""
    limits = rng.choices(
        [
            {"memory": rng.randint(1000, 40_000)},
            {"memory": rng.randint(1000, 40_000), "cores": rng.randint(5, 50)},
            {"cores": rng.choice([10, 25, 50])},
            {"gpu": rng.choice([1, 1, 1, 2, 4])},
        ],
        weights=[40, 35, 10, 15],
    )[0]
    host = {"cpu": rng.choice([1, 2, 4]), "ram": f"{rng.choice([2, 8, 16])}Gi"}
    labels = {"timed": "yes"} if timed else {}
    manifest = builders.pod(
        name, labels=labels, spec={"schedulerName": scheduler}, **host, **limits
    )
    return replicas.dress(manifest, rng)


def queues(nodes):
    """Ten departments of ten teams, guaranteed a quarter of the GPUs. Also returns the leaves."""
    share = 8000 * nodes // 400
    departments = {f"dept-{n}": {"guaranteed": f"{10 * share}m"} for n in range(10)}
    team = {"guaranteed": f"{share}m", "limit": f"{20 * share}m"}
    teams = {f"team-{n}": team | {"parent": f"dept-{n // 10}"} for n in range(100)}
    return departments | teams, list(teams)


def in_ms(seconds):
    ordered = sorted(seconds)
    median, worst = statistics.median(ordered), ordered[-1]
    return f"median {median * 1000:.1f} ms, worst {worst * 1000:.1f} ms of {len(ordered)}"
