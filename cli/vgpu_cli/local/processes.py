"""The processes of a local cluster: each has a log, and all can be stopped from another process."""

import asyncio
import contextlib
import fcntl
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from vgpu_api.errors import SetupError
from vgpu_cli.local import programs

T = TypeVar("T")

VGPU = (sys.executable, "-m", "vgpu_cli")

_reserved: set[int] = set()


def free_port() -> int:
    """Returns an unused port that no other call returns, in any process, until this one ends.

    It lies below the range of outgoing connections, one of which could otherwise take it first.
    """
    while True:
        port = 10_300 + int.from_bytes(os.urandom(2)) % 20_000
        if _reserve(port):
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port


def _reserve(port: int) -> bool:
    """Locks the port's byte of a shared file. The kernel unlocks it when this process ends."""
    if port in _reserved:  # A process is never refused a lock that it holds.
        return False
    reservations = _reservations()
    try:
        fcntl.lockf(reservations, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
    except (BlockingIOError, PermissionError):
        return False
    _reserved.add(port)
    return True


@functools.cache
def _reservations() -> int:
    programs.cache().mkdir(parents=True, exist_ok=True)
    return os.open(programs.cache() / ".ports", os.O_WRONLY | os.O_CREAT, 0o600)


class Processes:
    """A group of child processes, each with a name and a log in the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        (folder / "logs").mkdir(parents=True, exist_ok=True)

    def log_of(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def start(
        self, name: str, command: Sequence[object], env: Mapping[str, str] | None = None
    ) -> None:
        with self.log_of(name).open("ab") as log:
            self.running[name] = child = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        # The start time is recorded too, so that a reused ID never names another process.
        with (self.folder / "pids").open("a") as pids:
            print(child.pid, psutil.Process(child.pid).create_time(), file=pids)

    async def stop(self, name: str, *, kill: bool = False) -> int:
        child = self.running.pop(name)
        child.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
        try:
            return await asyncio.to_thread(child.wait, 15)
        finally:
            child.kill()

    def kill_all(self) -> None:
        while self.running:
            _, child = self.running.popitem()
            child.kill()
            child.wait()

    async def until(
        self, check: Callable[[], Awaitable[T | None]], what: str, timeout_s: float = 90
    ) -> T:
        """Returns the check's first true result. Gives up early if a process has died."""
        deadline = time.monotonic() + timeout_s
        while not (result := await check()):
            for name, child in self.running.items():
                if child.poll() is not None:
                    tail = self.log_of(name).read_text(errors="replace").splitlines()[-10:]
                    raise SetupError("\n".join([f"{name} has stopped. Its log ends:", *tail]))
            if time.monotonic() > deadline:
                raise SetupError(f"gave up waiting for {what} after {timeout_s:g} s")
            await asyncio.sleep(0.1)
        return result


def kill_recorded(folder: Path) -> None:
    """Kills what a `Processes` in another process started there."""
    found = []
    for line in reversed((folder / "pids").read_text().splitlines()):
        pid, started = line.split()
        with contextlib.suppress(psutil.NoSuchProcess):
            if abs((process := psutil.Process(int(pid))).create_time() - float(started)) < 2:
                process.kill()
                found.append(process)
    psutil.wait_procs(found, timeout=2)
