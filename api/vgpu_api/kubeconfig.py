"""Finds the cluster, as kubectl would."""

import dataclasses
import os
import urllib.parse
import urllib.request
from pathlib import Path

import yaml
from kubernetes_asyncio import client, config

from vgpu_api.errors import SetupError

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclasses.dataclass(frozen=True)
class Target:
    """Which cluster to talk to. The default is KUBECONFIG, else the one that we run in."""

    kubeconfig: str | None = None
    context: str | None = None

    async def load(self) -> tuple[client.Configuration, str]:
        """Fresh credentials, and the namespace that goes with them."""
        settings = client.Configuration()
        path = self.kubeconfig or os.environ.get("KUBECONFIG")
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ and _POD_NAMESPACE.exists():
            config.load_incluster_config(settings)
            namespace = _POD_NAMESPACE.read_text().strip()
        else:
            namespace = await self._load_file(path or "~/.kube/config", settings)
        _resolve_proxy(settings)
        return settings, namespace

    async def _load_file(self, path: str, settings: client.Configuration) -> str:
        try:
            if not any(Path(each).expanduser().exists() for each in path.split(os.pathsep)):
                raise FileNotFoundError("there is no such file")
            loader = await config.load_kube_config(path, self.context, settings)
        except (config.ConfigException, OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise SetupError(
                f"cannot use the kubeconfig {path}: {str(error).rstrip('.')}. "
                "Set KUBECONFIG to a file that kubectl can use."
            ) from None
        return str((loader.current_context or {})["context"].get("namespace") or "default")


def _resolve_proxy(settings: client.Configuration) -> None:
    """Left to itself, aiohttp looks the proxy up in a thread on every request."""
    settings.trust_env = False
    server = urllib.parse.urlsplit(str(settings.host))
    if not settings.proxy and not urllib.request.proxy_bypass(server.netloc):
        settings.proxy = urllib.request.getproxies().get(server.scheme)
