"""Namespaces and cgroups that keep a whole Kubernetes node off the host."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from pathlib import Path

import psutil

from vgpu_cli.local.processes import Processes

SUBNET = "10.88.0.0/24"
ADDRESS = "10.88.0.1"

_CLONE_NEWNET = 0x40000000
_JOIN = 'while [ "$1" != -- ]; do echo 0 >"$1"; shift; done; shift; exec "$@"'


class Sandbox:
    def __init__(self, init, cgroups):
        self._init = init
        self._cgroups = cgroups

    def path(self, inside):
        return Path(f"/proc/{self._init}/root{inside}")

    def command(self, *command):
        lists = [cgroup / "system/cgroup.procs" for cgroup in self._cgroups]
        enter = ["nsenter", "--all", f"--target={self._init}"]
        return ["sh", "-ec", _JOIN, "sh", *lists, "--", *enter, *command]

    def run(self, *command):
        return subprocess.check_output(self.command(*command), text=True)

    def kill_containers(self):
        """With their shims, which have become children of the sandbox's first process."""
        shims = [each for each in psutil.Process(self._init).children() if "shim" in each.name()]
        doomed = [each for shim in shims for each in (shim, *shim.children(recursive=True))]
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(doomed, timeout=30)


class SandboxedProcesses(Processes):
    def __init__(self, folder, sandbox):
        super().__init__(folder)
        self._sandbox = sandbox

    def start(self, name, command, env=None):
        super().start(name, self._sandbox.command(*command), env)

    def kill(self, name):
        """Our child is nsenter, which passes no signal on."""
        nsenter = self.running.pop(name)
        for program in psutil.Process(nsenter.pid).children():
            program.kill()
        nsenter.wait()


@contextlib.contextmanager
def entered():
    """Until it ends, this thread's network is the sandbox's."""
    name = f"vgpu-test-{secrets.token_hex(4)}"
    cgroups = [parent / name for parent in _parent_cgroups()]
    command = ["bash", Path(__file__).with_suffix(".sh"), f"{ADDRESS}/24", *cgroups]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as holder:
        assert holder.stdout.readline() == b"ready\n"
        (unshare,) = psutil.Process(holder.pid).children()
        (init,) = unshare.children()
        for cgroup in cgroups:
            _empty(cgroup)
        with _network_of(init.pid):
            yield Sandbox(init.pid, cgroups)
    assert not [cgroup for cgroup in cgroups if cgroup.exists()]


def _parent_cgroups():
    """Our own, so that our limits hold. On v2 the root, as ours could hand down no controllers."""
    root = Path("/sys/fs/cgroup")
    if (root / "cgroup.controllers").exists():
        return [root]
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = (root / f"{name.removeprefix('name=') or 'unified'}{path}" for _, name, path in lines)
    return [cgroup for cgroup in own if cgroup.exists()]


def _empty(cgroup):
    """On v2, runc cannot enable controllers below a cgroup that holds processes."""
    for pid in (cgroup / "cgroup.procs").read_text().split():
        (cgroup / "system/cgroup.procs").write_text(pid)


@contextlib.contextmanager
def _network_of(pid):
    with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{pid}/ns/net").open() as new:
        _set_network(new)
        try:
            yield
        finally:
            _set_network(ours)


def _set_network(namespace):
    # os.setns needs Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
