"""One set of credentials, ready for use, and what shows that it is out of date."""

import math
import os
import ssl
import tempfile
import time
from collections.abc import Iterable

from kubernetes_asyncio import client

from vgpu_api.client import proxies
from vgpu_api.client.credential_plugin import Credential


class Access:
    """An API server's address, with one set of credentials for it."""

    def __init__(
        self,
        settings: client.Configuration,
        namespace: str,
        context: str | None = None,
        issued: Credential | None = None,
        impersonation: Iterable[tuple[str, str]] = (),
    ) -> None:
        """`issued` is what a credential plugin gave. `impersonation` has headers."""
        issued = issued or Credential()
        self.server = str(settings.host)
        self.server_name = settings.tls_server_name
        self.proxy = settings.proxy or proxies.for_server(self.server)
        self.namespace = namespace
        self.context = context
        self.impersonation = tuple(impersonation)
        expiry = issued.expiration_timestamp
        self.expires_at = expiry.timestamp() if expiry else math.inf
        self._settings = settings
        self._issued_token = issued.token and f"Bearer {issued.token}"
        files = settings.ssl_ca_cert, settings.cert_file, settings.key_file
        self._files = [each for each in files if each]
        # The versions are noted before the files are read, so that no change is missed.
        self._versions = self._versions_now()
        self.tls = _tls(settings, issued)

    async def authorization(self) -> str:
        # The library rereads a pod's token each minute.
        token = self._issued_token or await self._settings.get_api_key_with_prefix("BearerToken")
        return (token or "").strip()

    def is_stale(self) -> bool:
        return time.time() >= self.expires_at or self._versions != self._versions_now()

    def keep_for(self, seconds: float) -> None:
        """Treats these credentials as fresh for that long, unless their files change again."""
        self.expires_at = time.time() + seconds
        self._versions = self._versions_now()

    def _versions_now(self) -> list[tuple[int, int, int] | None]:
        return [_version(each) for each in self._files]


def _version(file: str) -> tuple[int, int, int] | None:
    try:
        stat = os.stat(file)  # noqa: PTH116 - a Path would cost more, and this is in every request.
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _tls(settings: client.Configuration, issued: Credential) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    # As in kubectl, whatever the version of Python: a CA may lack the extensions that 3.13 asks
    # for, and need not be a root. The chain and the host name are still checked.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not settings.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    if issued.client_key_data:
        with tempfile.NamedTemporaryFile("w") as file:  # The ssl module reads only from files.
            file.write(f"{issued.client_certificate_data}\n{issued.client_key_data}")
            file.flush()
            tls.load_cert_chain(file.name)
    elif settings.cert_file:
        tls.load_cert_chain(settings.cert_file, settings.key_file)
    return tls
