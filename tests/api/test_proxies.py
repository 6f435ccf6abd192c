import asyncio

import pytest

from tests.api.servers import caller
from vgpu_api.client import proxies

PROXY = "http://proxy.test:3128"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in "http_proxy", "https_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("10.96.0.0/12", "10.96.0.1", True),
        ("10.96.0.0/12", "10.112.0.1", False),
        ("10.96.5.5/12", "10.96.0.1:6443", True),
        ("10.96.0.0/12", "[::ffff:10.96.0.1]", True),
        ("10.96.0.0/12", "[fd00::1]", False),
        ("10.96.0.0/12", "api.test", False),
        ("fd00::/108", "[fd00::1]:6443", True),
        ("10.96.0.1", "10.96.0.1:6443", True),
        ("10.96.0.1:443", "10.96.0.1", True),
        ("10.96.0.1:443", "10.96.0.1:6443", False),
        ("fd00:0::1", "[fd00::1]", True),
        ("[fd00::1]:6443", "[fd00::1]:6443", True),
        ("[fd00::1]:6443", "[fd00::1]", False),
        ("0.1", "10.96.0.1", False),
        ("corp.test", "corp.test", True),
        ("CORP.test", "api.Corp.test", True),
        ("corp.test", "acorp.test", False),
        (".corp.test", "api.corp.test", True),
        (".corp.test", "corp.test", False),
        ("*.corp.test", "api.corp.test", True),
        ("*.corp.test", "corp.test", False),
        ("corp.test:443", "api.corp.test", True),
        ("corp.test:443", "api.corp.test:6443", False),
        ("other.test, *", "api.test", True),
        ("10.0.0.0/99,, :443 , api.test ", "api.test", True),
        ("10.0.0.0/99,,:443", "10.0.0.1", False),
        ("", "api.test.", False),
        ("", "localhost:6443", True),
        ("", "127.0.0.2", True),
        ("", "[::1]", True),
    ],
)
async def test_no_proxy_is_read_as_kubectl_reads_it(server, monkeypatch, no_proxy, host, direct):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    access = await server.kubeconfig(cluster={"server": f"https://{host}"}).load()
    assert access.proxy == (None if direct else PROXY)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"https_proxy": "proxy.test:3128"}, PROXY),
        ({"HTTPS_PROXY": PROXY, "https_proxy": "http://other.test"}, PROXY),
        ({"HTTPS_PROXY": PROXY, "NO_PROXY": "", "no_proxy": "api.test"}, None),
        ({"HTTP_PROXY": PROXY}, None),
    ],
)
def test_the_variables_are_those_of_kubectl(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxies.for_server("https://api.test") == expected


@pytest.mark.parametrize("named_in", ["environment", "kubeconfig"])
async def test_requests_go_through_the_proxy(server, monkeypatch, named_in):
    asked = []

    async def copy(reader, writer):
        try:
            while data := await reader.read(2**16):
                writer.write(data)
        finally:
            writer.close()

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        answers, onward = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, onward), copy(answers, writer), return_exceptions=True)

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
        address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        cluster = {"server": "https://api.test"}
        if named_in == "environment":
            monkeypatch.setenv("HTTPS_PROXY", address)
        else:
            monkeypatch.setenv("NO_PROXY", "*")  # It has no say over `proxy-url`.
            cluster["proxy-url"] = f"http://{address}"
        async with server.connect(cluster=cluster) as kube:
            assert await caller(kube) == "plain"
    assert asked == [[b"CONNECT", b"api.test:443"]]
