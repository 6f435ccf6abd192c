"""Finds the cluster, as kubectl would."""

import dataclasses
import os
from pathlib import Path

import msgspec
import yaml
from kubernetes_asyncio import client, config
from kubernetes_asyncio.config import kube_config

from vgpu_api.client.access import Access
from vgpu_api.client.credential_plugin import Credential, Plugin
from vgpu_api.client.impersonation import Impersonation
from vgpu_api.errors import SetupError

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_UNUSABLE = config.ConfigException, OSError, ValueError, TypeError, yaml.YAMLError


@dataclasses.dataclass(frozen=True)
class Target:
    """A choice of cluster. The default is the one in KUBECONFIG, or else the one that we run in."""

    kubeconfig: str | None = None
    context: str | None = None

    async def load(self) -> Access:
        """Reads the credentials afresh."""
        path = self.kubeconfig or os.environ.get("KUBECONFIG")
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ and _POD_NAMESPACE.exists():
            return _load_service_account()
        path = path or "~/.kube/config"
        try:
            return await self._load_file(path)
        except _UNUSABLE as error:
            raise SetupError(
                f"cannot use the kubeconfig {path}: {str(error).rstrip('.')}. "
                "Set KUBECONFIG to a file that kubectl can use."
            ) from None

    async def _load_file(self, path: str) -> Access:
        if not any(Path(each).expanduser().exists() for each in path.split(os.pathsep)):
            raise FileNotFoundError("there is no such file")
        files = kube_config.KubeConfigMerger(path)
        loader = _Loader(
            files.config,
            self.context,
            config_base_path=None,
            config_persister=lambda *_: files.save_changes(),
        )
        settings = client.Configuration()
        await loader.load_and_set(settings)
        chosen = loader.current_context or {}
        namespace = str(chosen["context"].get("namespace") or "default")
        issued = await loader.ask_plugin(settings)
        return Access(settings, namespace, chosen["name"], issued, loader.impersonation().headers())


class _Loader(kube_config.KubeConfigLoader):
    """kubernetes-asyncio's loader of kubeconfigs, with our own way to run a credential plugin."""

    async def load_from_exec_plugin(self) -> bool:
        return False  # `ask_plugin` does it.

    def impersonation(self) -> Impersonation:
        return msgspec.convert(self._user.value if self._user else {}, Impersonation)

    async def ask_plugin(self, settings: client.Configuration) -> Credential | None:
        """Runs the plugin, unless the kubeconfig has a token or a certificate, as kubectl does."""
        section = self._user and self._user.safe_get("exec")
        if not section or settings.api_key or settings.cert_file:
            return None
        assert self._user
        assert self._cluster
        folder = Path(self._user.path or "").absolute().parent
        plugin = msgspec.convert(section, Plugin)
        return await plugin.run(folder, self._cluster.value, settings.ssl_ca_cert)


def _load_service_account() -> Access:
    settings = client.Configuration()
    try:
        config.load_incluster_config(settings)
        return Access(settings, _POD_NAMESPACE.read_text().strip())
    except _UNUSABLE as error:
        raise SetupError(
            f"cannot use the pod's service account: {str(error).rstrip('.')}. "
            "Mount its token, or set KUBECONFIG."
        ) from None
