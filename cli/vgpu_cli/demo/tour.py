"""What the demo does and says, in order."""

import asyncio
import contextlib
import json
import shlex
import shutil
import signal
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import typer
from rich.console import Console

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.errors import SetupError
from vgpu_api.k8s.pods import Pod
from vgpu_api.process import tasks
from vgpu_cli import resizing
from vgpu_cli.demo import cluster, gpu_processes, workload
from vgpu_cli.demo.kubelet import JOB_SECONDS
from vgpu_cli.flags import Format
from vgpu_cli.local import kubelet, processes, programs
from vgpu_cli.local.control_plane import ControlPlane
from vgpu_cli.top import reading, report, table
from vgpu_cli.views import gpus, printing, snapshot
from vgpu_cli.views.reader import Reader

_PREFIX = "vgpu-demo-"


async def run(*, keep: bool) -> None:
    plane = cluster.control_plane(Path(tempfile.mkdtemp(prefix=_PREFIX)))
    interrupted = tasks.set_on_signal(asyncio.Event())
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, interrupted.set)
    kept = False
    try:
        await tasks.race(_tour(plane, keep=keep), interrupted.wait())
        if interrupted.is_set():
            raise typer.Exit(130)
        if keep:
            _say_how_to_go_on(plane)
            kept = True
    finally:
        if not kept:
            plane.processes.kill_all()
            shutil.rmtree(plane.folder)
    if not kept:
        typer.echo("\nCleaned up. To explore the cluster yourself, run vgpu demo --keep.")


async def stop(folder: Path) -> None:
    if not (folder.resolve().name.startswith(_PREFIX) and (folder / "pids").is_file()):
        raise SetupError(f"{folder} holds no demo; give the folder that vgpu demo --keep printed")
    processes.kill_recorded(folder)
    shutil.rmtree(folder.resolve())
    typer.echo("Stopped and cleaned up.")


async def _tour(plane: ControlPlane, *, keep: bool) -> None:
    if not programs.are_cached(*programs.CONTROL_PLANE):
        with _step("Fetching etcd and Kubernetes from conda-forge (once, about 110 MB)"):
            await programs.fetch(*programs.CONTROL_PLANE)
    with _step("Starting etcd, kube-apiserver, the controller manager and kube-scheduler"):
        await cluster.start_control_plane(plane)
    async with Kube.connect(plane.target) as kube:
        count = len(workload.NODES)
        with _step(f"Starting the operator, its webhook, and {count} agents on simulated GPUs"):
            ports = {"operator": await cluster.start_operator(plane, kube)}
            ports |= await cluster.add_nodes(plane, kube, workload.NODES)
            await cluster.until_pods_are_admitted(plane, kube)
        with _step(f"Submitting {len(workload.pods())} pods and a Deployment to stand-in kubelets"):
            await cluster.run_workload(plane, kube)
            await cluster.deploy(plane, kube)
            await cluster.until_reported(plane, kube)
        pods = {pod.metadata.name: pod for pod in await kube.list(paths.pods("default"), Pod)}
        async with gpu_processes.running(plane, kube, pods.values()):
            await _show(plane, pods)
            await _show_top(plane)
            await _show_resize(kube)
        await _show_move(plane, kube)
        typer.echo()
        with _step("Submitting a gang of two to research, whose GPUs students have borrowed"):
            alone, evicted = await cluster.run_gang(plane, kube)
    _heading("The gang's first pod waited for its second")
    typer.echo(alone)
    _heading(f"Then research took its guarantee back from {workload.BORROWER}")
    typer.echo(evicted)
    _heading("$ kubectl get pods -l vgpu.io/gang=finetune")
    typer.echo(plane.kubectl("get", "pods", "-l", "vgpu.io/gang=finetune"), nl=False)
    _heading("$ kubectl get vgpuqueues")
    typer.echo(plane.kubectl("get", "vgpuqueues"), nl=False)
    if keep:
        typer.echo()
        with _step(f"Adding the node {workload.SPARE}, with {workload.SPARE_GPUS} GPUs for you"):
            async with Kube.connect(plane.target) as kube:
                ports |= await cluster.add_spare_node(plane, kube)
        _heading("Metrics")
        for name, port in ports.items():
            typer.echo(f"{name:9} http://127.0.0.1:{port}/metrics")


async def _show(plane: ControlPlane, pods: dict[str, Pod]) -> None:
    _heading("$ kubectl get vgpunodes")
    typer.echo(plane.kubectl("get", "vgpunodes"), nl=False)
    _heading("$ vgpu status")
    async with Reader.connect(plane.target) as kube:
        handlers = (await snapshot.take(kube, kube.namespace)).handlers
    printing.show(gpus.report(handlers, [], None), Format.TEXT, gpus.draw)
    _heading("What the agent handed to the container of llm")
    variables = json.loads(pods["llm"].metadata.annotations[kubelet.ENVIRONMENT])["main"]
    for name in names.ENV_GPUS, names.ENV_MEMORY_MIB, names.ENV_CORES:
        typer.echo(f"{name}={variables[name]}")
    _heading(f"Why {workload.WAITING} is Pending")
    typer.echo(pods[workload.WAITING].status.conditions[0].message)


async def _show_top(plane: ControlPlane) -> None:
    async def measured() -> report.Top | None:
        found = await reading.read(plane.target, None, everywhere=True)
        top = report.of(found, "pod", idle_after_s=1800)
        using = {row.name for row in top.rows if row.memory.used}
        return top if using == workload.USE.keys() and not top.total.unmeasured_pods else None

    top = await plane.processes.until(measured, "the agents' reports")
    _heading("$ vgpu top")
    printing.show(top, Format.TEXT, table.draw)


async def _show_resize(kube: Kube) -> None:
    _heading(f"$ vgpu resize {workload.SHRUNK} --memory {workload.SHRUNK_TO}")
    await resizing.resize(
        kube, "default", workload.SHRUNK, None, workload.SHRUNK_TO, say=typer.echo, timeout_s=30
    )


async def _show_move(plane: ControlPlane, kube: Kube) -> None:
    typer.echo()
    with _step(f"Submitting {workload.MOVED_FOR}, which wants a whole T4 while both are in use"):
        moved = await cluster.run_move(plane, kube)
    _heading(f"The pod of {workload.MOVABLE} is movable, and went into the room that was freed")
    typer.echo(moved)


def _say_how_to_go_on(plane: ControlPlane) -> None:
    folder, programs_folder = shlex.quote(str(plane.folder)), shlex.quote(str(plane.programs))
    scripts, operator = sysconfig.get_path("scripts"), plane.processes.running["operator"]
    _heading("The cluster is still running")
    typer.echo(
        f"""\
export KUBECONFIG={folder}/kubeconfig
export PATH={programs_folder}:$PATH:{shlex.quote(scripts)}

Apply any Pod, Deployment or Job. The namespace default is adopted, so it also takes manifests
for HAMi, Volcano, Koordinator and KAI. No container really runs: any image will do, there are
no logs, and a Job's pods succeed after {JOB_SECONDS} s.

Run the examples, from a checkout:
  kubectl apply -f manifests/examples/inference.yaml -f manifests/examples/hami.yaml
See where pods went:
  vgpu status
Free a GPU, and {workload.WAITING} starts:
  kubectl delete pod {workload.GANG[0]}
Read the operator's log:
  tail -f {folder}/logs/operator.log
Break a GPU by adding xids: [79] to it in:
  {folder}/small/gpus.yaml
Restart the operator from edited source (with an editable install, as make demo has):
  kill {operator.pid}; sleep 2; {shlex.join(cast(list[str], operator.args))}
Stop everything:
  vgpu demo --stop {folder}"""
    )


@contextlib.contextmanager
def _step(doing: str) -> Iterator[None]:
    began = time.monotonic()
    with Console().status(doing):
        yield
    typer.echo(f"{typer.style('done', fg='green')} {time.monotonic() - began:4.1f} s  {doing}")


def _heading(title: str) -> None:
    typer.secho(f"\n{title}", bold=True)
