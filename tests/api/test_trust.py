import ssl

import pytest

from tests.api.servers import Identity, Server, caller
from vgpu_api.client.failures import KubeError
from vgpu_api.errors import SetupError


@pytest.fixture
def strict_by_default(monkeypatch):
    """Python is so from 3.13 on. This gives older ones the same default."""
    create = ssl.create_default_context

    def create_strict(*arguments, **keywords):
        context = create(*arguments, **keywords)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


@pytest.mark.usefixtures("strict_by_default")
@pytest.mark.parametrize("missing", ["key_usage", "key_ids"])
async def test_certificates_may_lack_extensions_that_kubectl_does_without(tmp_path, missing):
    ca = Identity("ca", is_ca=True, **{missing: False})
    own = Identity("api.test", ca, **{missing: False})
    async with Server(tmp_path, ca, own).running() as server, server.connect() as kube:
        assert await caller(kube) == "plain"


async def test_the_ca_need_not_be_a_root(tmp_path):
    ca = Identity("ca", Identity("root", is_ca=True), is_ca=True)
    async with Server(tmp_path, ca).running() as server, server.connect() as kube:
        assert await caller(kube) == "plain"


async def test_another_ca_is_refused_until_the_file_names_it(server):
    (server.folder / "ca.pem").write_text(Identity("another", is_ca=True).certificate)
    async with server.connect() as kube:
        with pytest.raises(KubeError, match="CERTIFICATE_VERIFY_FAILED"):
            await caller(kube)
        with (server.folder / "ca.pem").open("a") as bundle:
            bundle.write(server.ca.certificate)
        assert await caller(kube) == "plain"


async def test_the_servers_name_is_checked(server):
    async with server.connect(cluster={"tls-server-name": "api.test"}) as kube:
        assert await caller(kube) == "plain"
    async with server.connect(cluster={"tls-server-name": "other.test"}) as kube:
        with pytest.raises(KubeError, match="Hostname mismatch"):
            await caller(kube)


async def test_the_kubeconfig_can_turn_the_checks_off(server):
    (server.folder / "ca.pem").write_text(Identity("another", is_ca=True).certificate)
    async with server.connect(cluster={"insecure-skip-tls-verify": True}) as kube:
        assert await caller(kube) == "plain"


async def test_a_damaged_ca_is_a_fault_of_the_kubeconfig(server):
    (server.folder / "ca.pem").write_text("nonsense")
    with pytest.raises(SetupError, match="cannot use the kubeconfig"):
        await server.kubeconfig().load()
