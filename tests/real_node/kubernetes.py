"""All of Kubernetes on one node, inside the sandbox."""

import json
import shutil
import subprocess

from tests.real_node import images
from tests.real_node.sandbox import ADDRESS, SUBNET, SandboxedProcesses
from vgpu_cli.local import programs
from vgpu_cli.local.control_plane import ControlPlane

NODE = "n1"
NODE_PROGRAMS = f"kubernetes-node {programs.KUBERNETES}.*"

_API_SERVER = (
    "--service-cluster-ip-range=10.96.0.0/16",  # A pod would keep loopback addresses to itself.
    "--kubelet-preferred-address-types=InternalIP",
)
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{cni}" }}
"""
_BRIDGE = {
    "type": "bridge",
    "bridge": "bridge0",
    "ipam": {
        "type": "host-local",
        "ranges": [[{"subnet": SUBNET, "gateway": ADDRESS}]],
        "routes": [{"dst": "0.0.0.0/0"}],
    },
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {},
    "failCgroupV1": False,
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "maxOpenFiles": 20000,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
}
# What memory held is gone after a reboot, and the kernel has another ID.
_FORGET = r"""
findmnt --raw --noheadings --output TARGET |
    grep -E '^(/var/lib/kubelet|/run/containerd|/run/netns)/' |
    sort --reverse | xargs --no-run-if-empty umount --lazy
rm -rf /run/cdi /run/containerd /run/netns/*
find /sys/fs/cgroup -depth -type d -path '*/k8s.io/*' -delete
id=$(mktemp -p /run)
cat /proc/sys/kernel/random/uuid >"$id"
chmod 444 "$id"
mount --bind "$id" /proc/sys/kernel/random/boot_id
"""
_QUICK_REPORTS = {"nodeStatusUpdateFrequency": "2s"}  # By default, tests would often wait 10 s.


def containerd_version():
    """Of the first on the PATH, as (major, minor)."""
    said = subprocess.check_output(["containerd", "--version"], text=True)
    major, minor, *_ = said.split()[2].removeprefix("v").split(".")
    return int(major), int(minor)


def has_cdi():
    return bool(shutil.which("containerd")) and containerd_version() >= (1, 7)


class Kubernetes:
    def __init__(self, folder, sandbox):
        self.sandbox = sandbox
        self.plane = ControlPlane(folder, address=ADDRESS, flags=_API_SERVER)
        self.processes = self.plane.processes = SandboxedProcesses(folder, sandbox)
        self._folder = folder
        self._programs = programs.folder_of(NODE_PROGRAMS) / "bin"
        self._kubeconfig = f"--kubeconfig={self.plane.kubeconfig}"

    async def start(self, archives):
        self._configure_containerd()
        self._start_containerd()
        await self.plane.start()
        self._start_controllers()
        await self.processes.until(self._containerd_answers, "containerd")
        for archive in archives:
            self._ctr("images", "import", archive)
        self._start_kubelet()
        self._start_proxy()

    def restart_kubelet(self, *, quick_reports=True):
        self.processes.kill("kubelet")
        self._start_kubelet(quick_reports=quick_reports)

    async def reboot(self):
        """As after a power cut. The control plane stays, as if it were on another machine."""
        for name in "kubelet", "containerd":
            self.processes.kill(name)
        self.sandbox.kill_containers()
        self.sandbox.run("sh", "-ec", _FORGET)
        self._start_containerd()
        await self.processes.until(self._containerd_answers, "containerd")
        self._start_kubelet()

    def running_containers(self):
        """Each one's first process, by container ID, numbered as the node sees it."""
        rows = map(str.split, self._ctr("tasks", "list").splitlines()[1:])
        return {container: int(pid) for container, pid, state in rows if state == "RUNNING"}

    def kill_container(self, container):
        self._ctr("tasks", "kill", "--signal=KILL", container)

    def _ctr(self, *arguments):
        return self.sandbox.run("ctr", "--namespace=k8s.io", *arguments)

    async def _containerd_answers(self):
        try:
            return self._ctr("version")
        except subprocess.CalledProcessError:
            return None

    def _configure_containerd(self):
        cni = self._folder / "cni"
        cni.mkdir()
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [_BRIDGE]}
        (cni / "pods.conflist").write_text(json.dumps(network))
        config = self._folder / "containerd.toml"
        cdi = "enable_cdi = true\n" if containerd_version() == (1, 7) else ""
        config.write_text(_CONTAINERD.format(image=images.BUSYBOX, cni=cni) + cdi)
        if cdi:  # The agent looks for the setting where a node has it.
            self.sandbox.run("mount", "--bind", config, "/etc/containerd/config.toml")

    def _start_containerd(self):
        config = self._folder / "containerd.toml"
        self.processes.start("containerd", ["containerd", f"--config={config}"])

    def _start_controllers(self):
        # A busy machine is not a dead node.
        self.plane.start_controllers("--node-monitor-grace-period=10m")

    def _start_kubelet(self, *, quick_reports=True):
        config = self._folder / "kubelet.json"
        config.write_text(json.dumps(_KUBELET | (_QUICK_REPORTS if quick_reports else {})))
        flags = f"--config={config}", f"--hostname-override={NODE}", f"--node-ip={ADDRESS}"
        self.processes.start("kubelet", [self._programs / "kubelet", self._kubeconfig, *flags])

    def _start_proxy(self):
        flags = (
            f"--hostname-override={NODE}",
            "--proxy-mode=nftables",
            "--oom-score-adj=0",
            # At 0 it leaves the kernel's settings alone.
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
        )
        self.processes.start(
            "kube-proxy", [self._programs / "kube-proxy", self._kubeconfig, *flags]
        )
