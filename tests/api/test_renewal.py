import asyncio
import contextlib
import math
import os

import pytest

from tests.api.servers import PAST, Identity, Script, Server, caller
from vgpu_api.client import signing
from vgpu_api.client.failures import KubeError

FILES = {"client-certificate": "client.crt", "client-key": "client.key"}


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(signing, "_AFTER_REFUSAL_S", 0)
    monkeypatch.setattr(signing, "_BETWEEN_RENEWALS_S", math.inf)


def replace(path, text):
    path.with_name("next").write_text(text)
    path.with_name("next").replace(path)


def rotate_files(server, name):
    identity = Identity(name, server.ca)
    replace(server.folder / "client.crt", identity.certificate)
    replace(server.folder / "client.key", identity.key)


def issue(script, server, name, **more):
    return script.gives(**Identity(name, server.ca).as_credential, **more)


async def test_rotated_files_are_taken_up_while_a_watch_goes_on(server):
    rotate_files(server, "old")
    async with (
        server.connect(FILES) as kube,
        contextlib.aclosing(kube.lines("/watch", {}, silence_s=300)) as watch,
    ):
        server.events.put_nowait(b"before")
        assert await anext(watch) == b"before"
        assert await caller(kube) == "old"
        rotate_files(server, "new")
        assert await caller(kube) == "new"
        server.events.put_nowait(b"after")
        assert await anext(watch) == b"after"


async def test_a_session_that_was_lent_out_gets_the_new_certificate(server):
    rotate_files(server, "old")
    async with server.connect(FILES) as kube, kube.session() as session:
        assert await (await session.get(kube.server)).json() == "old"
        rotate_files(server, "new")
        assert await (await session.get(kube.server)).json() == "new"


async def test_half_a_rotation_leaves_the_old_certificate_in_use(server):
    rotate_files(server, "old")
    new = Identity("new", server.ca)
    async with server.connect(FILES) as kube:
        replace(server.folder / "client.crt", new.certificate)
        assert await caller(kube) == "old"
        replace(server.folder / "client.key", new.key)
        assert await caller(kube) == "new"


async def test_an_expired_certificate_is_renewed_before_the_server_refuses_it(server):
    script = issue(Script(server.folder), server, "old", expirationTimestamp=PAST)
    async with server.connect(script.user()) as kube:
        issue(script, server, "new", expirationTimestamp="2999-01-01T00:00:00Z")
        assert [await caller(kube), await caller(kube)] == ["new", "new"]
    assert len(script.runs) == 2


async def test_refused_requests_share_one_renewal_and_each_lands_once(server):
    script = issue(Script(server.folder), server, "old")
    async with server.connect(script.user()) as kube:
        assert await caller(kube) == "old"
        server.accepted_bodies.clear()
        server.refused.add("old")
        issue(script, server, "new")
        answers = await asyncio.gather(*(kube.post("/", number) for number in range(20)))
    assert set(answers) == {b'"new"'}
    assert sorted(map(int, server.accepted_bodies)) == list(range(20))
    assert len(script.runs) == 2


async def test_a_token_file_is_read_again_after_a_refusal(server):
    (server.folder / "token").write_text("old\n")
    async with server.connect({"tokenFile": "token"}) as kube:
        (server.folder / "token").write_text("new\n")
        server.refused.add("old")
        assert await caller(kube) == "new"


@pytest.mark.parametrize("later", ["exit 1", "true"], ids=["it fails", "its clock is behind"])
async def test_a_plugin_that_gives_nothing_better_is_not_run_for_every_request(server, later):
    script = Script(server.folder).gives(token="old", expirationTimestamp=PAST)
    async with server.connect(script.user()) as kube:
        Script(server.folder, later).user()
        assert [await caller(kube) for _ in range(3)] == ["old"] * 3
    assert len(script.runs) == 2


async def waiting_login(server, kube):
    """Starts a request whose plugin waits for a line on `gate`. Returns it, and the plugin's ID."""
    for name in "started", "gate":
        os.mkfifo(server.folder / name)
    Script(server.folder, "echo $$ > started; read line < gate").gives(token="new").user()
    request = asyncio.create_task(caller(kube))
    return request, int(await asyncio.to_thread((server.folder / "started").read_text))


async def test_a_login_outlives_the_request_that_began_it(server):
    script = Script(server.folder).gives(token="old", expirationTimestamp=PAST)
    async with server.connect(script.user()) as kube:
        request, _ = await waiting_login(server, kube)
        request.cancel()
        await asyncio.wait([request])
        await asyncio.to_thread((server.folder / "gate").write_text, "done\n")
        assert await caller(kube) == "new"
    assert len(script.runs) == 2


async def test_a_login_ends_with_the_client(server):
    script = Script(server.folder).gives(token="old", expirationTimestamp=PAST)
    async with server.connect(script.user()) as kube:
        request, plugin = await waiting_login(server, kube)
        request.cancel()
    with pytest.raises(ProcessLookupError):
        os.kill(plugin, 0)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"current": "theirs"}, id="another current context"),
        pytest.param(
            {"user": {"token": "theirs"}, "cluster": {"server": "https://127.0.0.1:1"}},
            id="another server",
        ),
    ],
)
async def test_credentials_that_are_meant_for_something_else_are_not_taken_up(server, change):
    async with server.connect() as kube:
        server.refused.add("plain")
        server.kubeconfig(**change)
        with pytest.raises(KubeError) as raised:
            await caller(kube)
    assert raised.value.status == 401


async def test_a_redirect_to_another_server_carries_no_credentials(server, tmp_path_factory):
    async with (
        Server(tmp_path_factory.mktemp("other"), server.ca).running() as other,
        server.connect() as kube,
        kube.session() as session,
        session.get(kube.server, params={"to": other.url}, ssl=False) as response,
    ):
        assert await response.json() == ""
