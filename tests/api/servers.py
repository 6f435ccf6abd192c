"""A TLS server on loopback that says who called it, with certificates and plugins to match."""

import asyncio
import contextlib
import dataclasses
import datetime
import ipaddress
import json
import ssl

import yaml
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target

VERSION = "client.authentication.k8s.io/v1"
PAST = "2000-01-01T00:00:00Z"


class Identity:
    """A key and its certificate."""

    def __init__(self, name, issuer=None, *, is_ca=False, key_usage=True, key_ids=True):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        issuer, public = issuer or self, self._key.public_key()
        draft = x509.CertificateBuilder(
            issuer._name,
            self._name,
            public,
            x509.random_serial_number(),
            datetime.datetime(2000, 1, 1),
            datetime.datetime(2999, 1, 1),
        ).add_extension(x509.BasicConstraints(is_ca, None), critical=True)
        if not is_ca:
            hosts = [x509.DNSName(name), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
            draft = draft.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        if key_usage:
            usage = x509.KeyUsage(True, *[False] * 4, is_ca, *[False] * 3)
            draft = draft.add_extension(usage, critical=True)
        if key_ids:
            for key_id in (
                x509.SubjectKeyIdentifier.from_public_key(public),
                x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer._key.public_key()),
            ):
                draft = draft.add_extension(key_id, critical=False)
        pem = serialization.Encoding.PEM
        self.certificate = draft.sign(issuer._key, hashes.SHA256()).public_bytes(pem).decode()
        self.key = self._key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode()

    @property
    def as_credential(self):
        return {"clientCertificateData": self.certificate, "clientKeyData": self.key}


class Server:
    """It answers with the caller's name and token, or with 401 where either is in `refused`."""

    def __init__(self, folder, ca=None, own=None):
        self.folder = folder
        self.ca = ca or Identity("ca", is_ca=True)
        self.refused = set()
        self.accepted_bodies = []
        self.events = asyncio.Queue()
        own = own or Identity("api.test", self.ca)
        (folder / "ca.pem").write_text(self.ca.certificate)
        (folder / "server.pem").write_text(own.certificate + own.key)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(folder / "server.pem")
        self._tls.load_verify_locations(cadata=self.ca.certificate)
        self._tls.verify_mode = ssl.CERT_OPTIONAL

    @contextlib.asynccontextmanager
    async def running(self):
        runner = web.ServerRunner(web.Server(self._answer, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        self.port = runner.addresses[0][1]
        self.url = f"https://127.0.0.1:{self.port}"
        try:
            yield self
        finally:
            await runner.cleanup()

    def kubeconfig(self, user=None, cluster=None, current="ours"):
        cluster = {"server": self.url, "certificate-authority": "ca.pem", **(cluster or {})}
        users = {"ours": user or {"token": "plain"}, "theirs": {"token": "theirs"}}
        content = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": name, "user": each} for name, each in users.items()],
            "contexts": [{"name": n, "context": {"cluster": "c", "user": n}} for n in users],
            "current-context": current,
        }
        (self.folder / "config").write_text(yaml.safe_dump(content))
        return Target(str(self.folder / "config"))

    def connect(self, user=None, cluster=None):
        return Kube.connect(self.kubeconfig(user, cluster))

    async def _answer(self, request):
        certificate = request.get_extra_info("peercert")
        caller = [certificate["subject"][0][0][1]] if certificate else []
        caller += request.headers.get("Authorization", "").split()[1:]
        body = await request.text()
        if self.refused.intersection(caller):
            return web.json_response({"message": "Unauthorized"}, status=401)
        if "to" in request.query:
            return web.Response(status=302, headers={"Location": request.query["to"]})
        if request.path != "/watch":
            self.accepted_bodies.append(body)
            return web.json_response(" ".join(caller))
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(await self.events.get() + b"\n")


@dataclasses.dataclass
class Script:
    """A credential plugin. It runs `first`, and then prints what it was told to give."""

    folder: object
    first: str = ""

    def user(self, **fields):
        path = self.folder / "plugin"
        path.write_text(
            f'#!/bin/sh\ncd "{self.folder}"\nprintf "%s\\n" "$KUBERNETES_EXEC_INFO" >> runs\n'
            f"{self.first}\ncat answer\n"
        )
        path.chmod(0o755)
        return {"exec": {"apiVersion": VERSION, "command": str(path), **fields}}

    def gives(self, version=VERSION, **status):
        answer = {"apiVersion": version, "kind": "ExecCredential", "status": status}
        (self.folder / "answer").write_text(json.dumps(answer))
        return self

    @property
    def runs(self):
        return [json.loads(line) for line in (self.folder / "runs").read_text().splitlines()]


async def caller(kube):
    return await kube.get("/", str)
