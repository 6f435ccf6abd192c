"""Real etcd and Kubernetes' control plane, as an ordinary user's processes."""

import copy
import importlib.resources
import os
import secrets
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target
from vgpu_api.errors import SetupError
from vgpu_cli.local import programs
from vgpu_cli.local.processes import Processes, free_port

# Without a controller manager, nothing would make service accounts or lift these taints.
WITHOUT_CONTROLLERS = (
    "--endpoint-reconciler-type=none",
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection",
)


class ControlPlane:
    """An etcd and a kube-apiserver that keep all their files in one folder."""

    def __init__(
        self,
        folder: Path,
        *,
        address: str = "127.0.0.1",
        flags: Sequence[str] = WITHOUT_CONTROLLERS,
    ) -> None:
        self.folder = folder
        self.processes = Processes(folder)
        self.kubeconfig = folder / "kubeconfig"
        self.target = Target(str(self.kubeconfig))
        self.programs = programs.folder_of(*programs.CONTROL_PLANE) / "bin"
        self.port = free_port()
        self.token = secrets.token_hex(16)
        self.signing_key = folder / "service-accounts.key"
        self.certificate = folder / "certificates" / "apiserver.crt"
        self._address = address
        self._flags = flags
        self._etcd = f"http://127.0.0.1:{free_port()}"

    async def start(self) -> None:
        await programs.fetch(*programs.CONTROL_PLANE)
        self._write_credentials()
        peers = f"http://127.0.0.1:{free_port()}"
        etcd = [
            self.program("etcd"),
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peers}",
            "--unsafe-no-fsync",  # The data is thrown away at the end.
        ]
        self.processes.start("etcd", etcd, {"ETCD_UNSUPPORTED_ARCH": "arm64"})
        await self.start_api_server()

    async def start_api_server(self, name: str = "kube-apiserver") -> None:
        api_server = [
            self.program("kube-apiserver"),
            f"--etcd-servers={self._etcd}",
            f"--bind-address={self._address}",
            f"--advertise-address={self._address}",
            f"--secure-port={self.port}",
            f"--cert-dir={self.certificate.parent}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            f"--service-account-key-file={self.signing_key}",
            f"--service-account-signing-key-file={self.signing_key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=127.96.0.0/16",
            *self._flags,
        ]
        self.processes.start(name, api_server)
        await self.processes.until(lambda: self._answers("/readyz"), "the API server")
        await self.processes.until(
            lambda: self._answers("/api/v1/namespaces/default"), "namespaces"
        )

    async def add_api_server(self, name: str, *flags: str) -> Target:
        """Starts another API server on the same etcd."""
        twin = copy.copy(self)
        twin.port, twin._flags = free_port(), [*self._flags, *flags]
        twin.target = Target(str(twin.write_kubeconfig(self.folder / f"kubeconfig-{name}")))
        await twin.start_api_server(name)
        return twin.target

    def program(self, name: str) -> Path:
        if not os.access(path := self.programs / name, os.X_OK):
            raise SetupError(
                f"{path} is missing or cannot be run; delete {self.programs.parent} to have it "
                "fetched again, or set XDG_CACHE_HOME to a folder that allows programs"
            )
        return path

    def command(self, name: str, *flags: str) -> list[object]:
        """The command that runs kube-scheduler or kube-controller-manager here, without a port."""
        common = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"
        return [self.program(name), *common, *flags]

    def start_controllers(self, *manager_flags: str) -> None:
        """Starts the controller manager and kube-scheduler."""
        manager = (
            f"--service-account-private-key-file={self.signing_key}",
            f"--root-ca-file={self.certificate}",
            f"--flex-volume-plugin-dir={self.folder / 'flex-volumes'}",
            *manager_flags,
        )
        for name, flags in ("kube-controller-manager", manager), ("kube-scheduler", ()):
            self.processes.start(name, self.command(name, *flags))

    async def apply_crds(self, folder: Path | None = None) -> None:
        """Applies the CRDs in the folder, or else those that came with the installed package."""
        source = folder or importlib.resources.files("vgpu_crds")
        async with Kube.connect(self.target) as kube:
            for file in source.iterdir():
                crd = yaml.safe_load(file.read_bytes())
                await kube.apply(f"{paths.CRDS}/{crd['metadata']['name']}", crd, "vgpu")
                await self._until_served(crd["spec"]["names"]["plural"])

    def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}"]
        command = [str(self.program("kubectl")), *own, *arguments]
        return subprocess.check_output(command, input=stdin, text=True)

    def write_kubeconfig(
        self, path: Path, *, server: str = "", token: str = "", namespace: str = "default"
    ) -> Path:
        cluster = {"server": server or f"https://{self._address}:{self.port}"}
        if cluster["server"].startswith("https"):
            cluster["certificate-authority"] = str(self.certificate)
        context = {"cluster": "local", "user": "local", "namespace": namespace}
        content: dict[str, Any] = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token or self.token}}],
            "contexts": [{"name": "local", "context": context}],
            "current-context": "local",
        }
        path.touch(0o600)
        path.write_text(yaml.safe_dump(content))
        return path

    async def _until_served(self, plural: str) -> None:
        path = f"/apis/{names.API_VERSION}/{plural}"
        await self.processes.until(lambda: self._answers(path), plural)

    async def _answers(self, path: str) -> bool:
        if not self.certificate.with_suffix(".key").exists():
            return False
        try:
            async with Kube.connect(self.target) as kube:
                return bool(await kube.request("GET", path))
        except KubeError:
            return False

    def _write_credentials(self) -> None:
        self.folder.chmod(0o700)
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        self.signing_key.write_bytes(key)
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig)
