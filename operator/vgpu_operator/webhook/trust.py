"""Keeps the webhook's Secret, its `caBundle` and this replica's TLS context in step."""

import asyncio
import base64
import dataclasses
import datetime
import logging
import ssl
import tempfile
import urllib.parse

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import Store
from vgpu_api.k8s.objects import Model, Object
from vgpu_api.process import tasks
from vgpu_api.process.probes import Endpoint
from vgpu_operator.webhook import certificates
from vgpu_operator.webhook.certificates import Files

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class WebhookOptions:
    """Where the webhook listens, how often its certificate changes, and what it adds to pods."""

    endpoint: Endpoint
    rotation: datetime.timedelta
    runtime_class: str = ""
    tolerated: tuple[str, ...] = ()
    gpu_operator: bool = False


class _Service(Model, frozen=True):
    """The Service through which the API server calls a webhook."""

    name: str
    namespace: str


class _ClientConfig(Model, frozen=True):
    """Where the API server calls a webhook, and which certificates it trusts there."""

    url: str = ""
    service: _Service | None = None
    ca_bundle: bytes = b""

    @property
    def host(self) -> str:
        if self.service:
            return f"{self.service.name}.{self.service.namespace}.svc"
        return urllib.parse.urlsplit(self.url).hostname or ""


class _Webhook(Model, frozen=True):
    """One entry of a MutatingWebhookConfiguration."""

    name: str
    client_config: _ClientConfig


class _Configuration(Object, frozen=True):
    """A MutatingWebhookConfiguration."""

    webhooks: tuple[_Webhook, ...] = ()


class _Secret(Object, frozen=True):
    """The Secret that holds the certificates and their keys."""

    data: dict[str, bytes] = {}


class WebhookTrust:
    """Issues, publishes and loads the webhook's certificate.

    Every replica runs one. Their writes carry versions, so that they cannot undo each other.
    """

    def __init__(self, kube: Kube, options: WebhookOptions) -> None:
        self.options = options
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.problem: str | None = "the webhook has no certificate yet"
        self._kube = kube
        self._served = b""
        self._changed = asyncio.Event()
        self._secrets_path = f"/api/v1/namespaces/{kube.namespace}/secrets"
        named, notify = f"metadata.name={names.WEBHOOK}", self._changed.set
        self._secrets = Store(kube, self._secrets_path, _Secret, fields=named, notify=notify)
        self._configurations = Store(
            kube, paths.WEBHOOKS, _Configuration, fields=named, notify=notify
        )

    async def run(self) -> None:
        await tasks.race(self._secrets.run(), self._configurations.run(), self._keep())

    async def _keep(self) -> None:
        await self._secrets.synced.wait()
        await self._configurations.synced.wait()
        while True:
            pause_s = min(3600, self.options.rotation.total_seconds() / 10)
            try:
                await self._step()
            except KubeError as error:
                pause_s = 1
                if error.failure is not Failure.CONFLICT:
                    log.warning("cannot update the webhook's certificate: %s", error)
            await tasks.wait_for(self._changed, pause_s)

    async def _step(self) -> None:
        """Makes at most one write. Its echo on the watch leads to the next step."""
        configuration = self._configurations.items.get(names.WEBHOOK)
        if configuration is None or not configuration.webhooks:
            log.warning(
                "no pod reaches the webhook: apply MutatingWebhookConfiguration %s", names.WEBHOOK
            )
            return
        secret = next(iter(self._secrets.items.values()), None)
        hosts = {hook.client_config.host for hook in configuration.webhooks}
        stored = secret.data if secret else {}
        now = datetime.datetime.now(datetime.UTC)
        files = certificates.renewed(stored, hosts, self.options.rotation, now)
        bundles = [hook.client_config.ca_bundle for hook in configuration.webhooks]
        if files is not stored:
            await self._store(files, secret)
        elif set(bundles) != {certificates.bundle(files)}:
            await self._publish(certificates.bundle(files), configuration)
        else:
            self._serve(files)

    async def _store(self, files: Files, secret: _Secret | None) -> None:
        version = {"resourceVersion": secret.metadata.resource_version} if secret else {}
        body = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": names.WEBHOOK, **version},
            "data": {name: base64.b64encode(data).decode() for name, data in files.items()},
        }
        await self._kube.apply(f"{self._secrets_path}/{names.WEBHOOK}", body, "vgpu-operator")
        log.info("issued a new certificate for the webhook")

    async def _publish(self, bundle: bytes, configuration: _Configuration) -> None:
        client = {"caBundle": base64.b64encode(bundle).decode()}
        patch = {
            "metadata": {"resourceVersion": configuration.metadata.resource_version},
            "webhooks": [{"name": h.name, "clientConfig": client} for h in configuration.webhooks],
        }
        await self._kube.patch(f"{paths.WEBHOOKS}/{names.WEBHOOK}", patch, "strategic-merge")

    def _serve(self, files: Files) -> None:
        """New connections get the new certificate. The listener and open connections stay."""
        if files[certificates.CERTIFICATE] != self._served:
            with tempfile.NamedTemporaryFile(buffering=0) as chain:
                chain.write(files[certificates.KEY] + files[certificates.CERTIFICATE])
                self.context.load_cert_chain(chain.name)
            self._served, self.problem = files[certificates.CERTIFICATE], None
