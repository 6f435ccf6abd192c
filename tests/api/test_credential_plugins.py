import asyncio
import base64
import os
import sys

import pytest

from tests.api.servers import Identity, Script, caller
from vgpu_api.errors import SetupError

PRINT_AUTHORIZATION = """
import asyncio, sys
from vgpu_api.client.kubeconfig import Target

async def main():
    print(await (await Target(sys.argv[1]).load()).authorization())

asyncio.run(main())
"""


@pytest.mark.parametrize(("mode", "heard"), [("IfAvailable", "1234"), ("Never", "nothing")])
async def test_a_person_sees_the_prompt_and_can_answer_it(server, mode, heard):
    talk = 'echo "Enter the code" >&2; read code; sed -i "s/CODE/${code:-nothing}/" answer'
    script = Script(server.folder, talk).gives(token="CODE")
    target = server.kubeconfig(script.user(interactiveMode=mode))
    keyboard, terminal = os.openpty()
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    program = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PRINT_AUTHORIZATION, target.kubeconfig, stdin=terminal, **pipes
    )
    try:
        assert await program.stderr.readline() == b"Enter the code\n"
    finally:
        os.write(keyboard, b"1234\n")
        output, _ = await program.communicate()
        os.close(keyboard)
        os.close(terminal)
    assert output.decode() == f"Bearer {heard}\n"
    assert script.runs[0]["spec"] == {"interactive": mode != "Never"}


async def test_a_token_and_a_certificate_are_both_sent(server):
    script = Script(server.folder).gives(token="t", **Identity("ann", server.ca).as_credential)
    async with server.connect(script.user(args=None, env=None)) as kube:
        assert await caller(kube) == "ann t"


async def test_a_relative_command_starts_from_the_kubeconfig(server):
    script = Script(server.folder, 'sed -i "s/WORDS/$1-$WHO/" answer').gives(token="WORDS")
    user = script.user(command="./plugin", args=["for"], env=[{"name": "WHO", "value": "ann"}])
    async with server.connect(user) as kube:
        assert await caller(kube) == "for-ann"


async def test_a_plugin_that_asks_is_told_of_the_cluster(server):
    script = Script(server.folder).gives(token="t")
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "gpus"}}
    user = script.user(provideClusterInfo=True)
    await server.kubeconfig(user, {"extensions": [extension]}).load()
    assert script.runs[0]["spec"]["cluster"] == {
        "server": server.url,
        "certificate-authority-data": base64.b64encode(server.ca.certificate.encode()).decode(),
        "config": {"audience": "gpus"},
    }


async def test_a_token_in_the_kubeconfig_comes_before_the_plugin(server):
    async with server.connect(Script(server.folder, "exit 1").user() | {"token": "own"}) as kube:
        assert await caller(kube) == "own"


@pytest.mark.parametrize(
    ("first", "gives", "fields", "complaint"),
    [
        ("exit 3", {}, {}, "failed with exit code 3. Log in again"),
        ("echo hello", {}, {}, "printed no ExecCredential"),
        ("", {}, {}, "neither a token nor a certificate"),
        ("", {"clientKeyData": "k"}, {}, "only one of a certificate and its key"),
        ("", {"version": "v0", "token": "t"}, {}, "speaks v0"),
        ("", {}, {"command": "./absent", "installHint": "Ask Ann."}, "cannot start: .* Ask Ann"),
        ("", {}, {"interactiveMode": "Always"}, "needs a terminal"),
    ],
)
async def test_a_failure_names_its_cause(server, monkeypatch, first, gives, fields, complaint):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    user = Script(server.folder, first).gives(**gives).user(**fields)
    with pytest.raises(SetupError, match=f"the credential plugin .*{complaint}"):
        await server.kubeconfig(user).load()
