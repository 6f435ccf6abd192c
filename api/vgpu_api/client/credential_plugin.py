"""Runs a kubeconfig's credential plugin, as kubectl does.

kubernetes-asyncio's runner hides the plugin's prompts, and drops a certificate's expiry.
"""

import asyncio
import base64
import contextlib
import datetime
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from vgpu_api.errors import SetupError

_EXTENSION = "client.authentication.k8s.io/exec"
_CLUSTER_KEYS = "server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url"


class Credential(msgspec.Struct, rename="camel"):
    """The token or the client certificate that a plugin has issued."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime.datetime | None = None


class _Answer(msgspec.Struct, rename="camel"):
    """The ExecCredential that a plugin prints."""

    api_version: str
    status: Credential


class _Variable(msgspec.Struct):
    """An environment variable that the kubeconfig sets for a plugin."""

    name: str
    value: str = ""


class Plugin(msgspec.Struct, rename="camel"):
    """A credential plugin, as the `exec` section of a kubeconfig's user describes it."""

    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None
    install_hint: str | None = None
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] | None = None
    provide_cluster_info: bool = False

    async def run(self, folder: Path, cluster: dict[str, Any], ca_file: str | None) -> Credential:
        """`folder` holds the kubeconfig, and `cluster` is that file's section."""
        interactive = self.interactive_mode != "Never" and os.isatty(0)
        if self.interactive_mode == "Always" and not interactive:
            raise self._error("needs a terminal", "Run this command in one.")
        spec: dict[str, Any] = {"interactive": interactive}
        if self.provide_cluster_info:
            spec["cluster"] = _described(cluster, ca_file)
        question = {"apiVersion": self.api_version, "kind": "ExecCredential", "spec": spec}
        variables = {each.name: each.value for each in self.env or ()}
        variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(question).decode()
        return self._parse(await self._output(folder, variables, interactive))

    async def _output(self, folder: Path, variables: dict[str, str], interactive: bool) -> bytes:
        try:
            # It inherits our stderr, which is where it asks a person to log in.
            process = await asyncio.create_subprocess_exec(
                folder / self.command if os.sep in self.command else self.command,
                *self.args or (),
                env=os.environ | variables,
                stdin=None if interactive else asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            cure = self.install_hint or "Install it, or correct its command in the kubeconfig."
            raise self._error(f"cannot start: {error.strerror}", cure.strip()) from None
        try:
            output, _ = await process.communicate()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.kill()
                await asyncio.wait_for(process.wait(), 1)  # Its children may keep the pipe open.
            raise
        if process.returncode:
            raise self._error(f"failed with exit code {process.returncode}", "Log in again.")
        return output

    def _parse(self, output: bytes) -> Credential:
        cure = "Check its arguments and its apiVersion in the kubeconfig."
        try:
            answer = msgspec.json.decode(output, type=_Answer)
        except msgspec.DecodeError as error:
            raise self._error(f"printed no ExecCredential: {error}", cure) from None
        given = answer.status
        if answer.api_version != self.api_version:
            raise self._error(f"speaks {answer.api_version}, not {self.api_version}", cure)
        if bool(given.client_certificate_data) != bool(given.client_key_data):
            raise self._error("gave only one of a certificate and its key", cure)
        if not given.token and not given.client_key_data:
            raise self._error("gave neither a token nor a certificate", cure)
        return given

    def _error(self, cause: str, cure: str) -> SetupError:
        return SetupError(f"the credential plugin {self.command} {cause}. {cure}")


def _described(cluster: dict[str, Any], ca_file: str | None) -> dict[str, Any]:
    told = {key: cluster[key] for key in _CLUSTER_KEYS if key in cluster}
    if ca_file:
        told["certificate-authority-data"] = base64.b64encode(Path(ca_file).read_bytes()).decode()
    for each in cluster.get("extensions") or ():
        if each.get("name") == _EXTENSION:
            told["config"] = each.get("extension")
    return told
