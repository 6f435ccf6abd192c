"""Runs the five controllers from the folder in VGPU_TEST_CONTROLLERS, on loopback."""

import base64
import os
import shutil
import socket
from pathlib import Path

import psutil
import pytest
import yaml

from tests.controllers import cases, recipe
from tests.controllers.stage import path_of
from tests.support import builders
from vgpu_api.client import paths
from vgpu_cli.local import webhooks
from vgpu_cli.local.processes import free_port

FOLDER = os.environ.get("VGPU_TEST_CONTROLLERS", "")
BY_KIND = {
    "LeaderWorkerSet": "lws",
    "JobSet": "jobset",
    "MPIJob": "mpi-operator",
    "RayCluster": "kuberay",
}
NAMES = [name for name in (*BY_KIND.values(), "kueue") if Path(FOLDER, name, "manager").exists()]
POD_GROUPS = {"scheduling.volcano.sh": "v1beta1", "scheduling.x-k8s.io": "v1alpha1"}

needed = pytest.mark.skipif(not FOLDER, reason="VGPU_TEST_CONTROLLERS names no folder")

_MPI_LEASE = "/apis/coordination.k8s.io/v1/namespaces/default/leases/mpi-operator"


class Controllers:
    """Each has a folder with its program, `manager`, and its release's `manifests.yaml`."""

    def __init__(self, cluster):
        assert psutil.net_if_addrs().keys() == {"lo"}, (
            "the MPI operator listens on port 8080 of every address; run these tests in a network "
            "namespace of their own, as docs/controllers.md shows"
        )
        self._cluster, self._plane = cluster, cluster.plane
        self._ports = {name: free_port() for name in NAMES}
        self._gang_schedulers = {}
        self._certificates = cluster.folder / "certificates"

    async def start(self):
        # The API server's own certificate is for loopback, so the webhooks can use it too.
        self._certificates.mkdir()
        for suffix in ".crt", ".key":
            source = self._plane.certificate.with_suffix(suffix)
            shutil.copy(source, self._certificates / f"tls{suffix}")
        # Kueue fills this Secret, but serves the certificate that it finds in its folder.
        secret = {"metadata": {"name": "kueue-webhook-server-cert"}}
        await self._cluster.create("/api/v1/namespaces/default/secrets", secret)
        for group, version in POD_GROUPS.items():
            await self._cluster.create(paths.CRDS, builders.pod_group_crd(group, version))
        manifests = {name: _manifests_of(name) for name in NAMES}
        for each in (each for name in NAMES for each in manifests[name]):
            if each["kind"] == "CustomResourceDefinition":
                versions = each["spec"]["versions"]  # The others need a webhook to convert them.
                each["spec"]["versions"] = [version for version in versions if version["storage"]]
                await self._cluster.create(paths.CRDS, each)
        for name in NAMES:
            await self.set_up_for(name)
        for name in NAMES:
            for each in manifests[name]:
                if each["kind"].endswith("WebhookConfiguration"):
                    await self._register(name, each)

    async def set_up_for(self, name, gang_scheduler=""):
        """Starts the controller, or starts it again if it ran for another gang scheduler."""
        if name not in NAMES:
            pytest.skip(f"{FOLDER} has no {name}/manager")
        if self._gang_schedulers.get(name) == gang_scheduler:
            return
        self._gang_schedulers[name] = gang_scheduler
        processes = self._plane.processes
        if name in processes.running:
            await processes.stop(name, kill=True)
        if name == "mpi-operator" and await self._cluster.get(_MPI_LEASE):
            await self._cluster.delete(_MPI_LEASE)
        command = [Path(FOLDER, name, "manager"), *self._flags(name, gang_scheduler)]
        processes.start(name, command, {"KUBECONFIG": str(self._plane.kubeconfig)})
        port = 8080 if name == "mpi-operator" else self._ports[name]
        await processes.until(lambda: _listens(port), name, timeout_s=200)

    def _flags(self, name, gang_scheduler):
        if name == "mpi-operator":
            return ["--lock-namespace=default", f"--gang-scheduling={gang_scheduler}"]
        if name == "kuberay":
            plugin = "scheduler-plugins" if gang_scheduler == cases.PLUGINS else gang_scheduler
            probes = f"--health-probe-bind-address=127.0.0.1:{self._ports[name]}"
            return [
                "--metrics-addr=0",
                probes,
                "--enable-leader-election=false",
                f"--batch-scheduler={plugin}",
            ]
        file = self._cluster.folder / f"{name}.yaml"
        file.write_text(yaml.safe_dump(self._configuration(name, gang_scheduler)))
        return [f"--config={file}"]

    def _configuration(self, name, gang_scheduler):
        webhook = {"host": "127.0.0.1", "port": self._ports[name]}
        common = {
            "apiVersion": f"config.{name}.x-k8s.io/v1alpha1",
            "kind": "Configuration",
            "webhook": webhook | {"certDir": str(self._certificates)},
            "metrics": {"bindAddress": "0"},
            "health": {"healthProbeBindAddress": "0"},
            "leaderElection": {"leaderElect": False},
        }
        if name == "kueue":
            kinds = ["batch/job", "pod", "deployment", "statefulset", "kubeflow.org/mpijob"]
            kinds += ["ray.io/raycluster", "jobset.x-k8s.io/jobset"]
            kinds += ["leaderworkerset.x-k8s.io/leaderworkerset"]
            own = {
                "namespace": "default",
                "managedJobsNamespaceSelector": {"matchLabels": {"vgpu.io/adopt": "true"}},
                "integrations": {"frameworks": kinds},
                "featureGates": {"VisibilityOnDemand": False},  # That is one more server.
            }
            return common | own | recipe.of_kind("Configuration")
        if name == "lws" and gang_scheduler:
            common["gangSchedulingManagement"] = {"schedulerProvider": gang_scheduler}
        return common | {"internalCertManagement": {"enable": False}}

    async def _register(self, name, configuration):
        """Under another name, so that Kueue leaves its trust alone. It still sorts before ours."""
        configuration = webhooks.at_port(configuration, self._ports[name])
        configuration["metadata"] = {"name": name}
        trusted = base64.b64encode(self._plane.certificate.read_bytes()).decode()
        for each in configuration["webhooks"]:
            each["clientConfig"]["caBundle"] = trusted
        await self._cluster.kube.apply(path_of(configuration), configuration, "test")


def _manifests_of(name):
    content = Path(FOLDER, name, "manifests.yaml").read_bytes()
    return list(filter(None, yaml.load_all(content, yaml.CSafeLoader)))


async def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
