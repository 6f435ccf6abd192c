"""Fetches real Kubernetes programs from conda-forge, once."""

import asyncio
import fcntl
import os
import shutil
import sys
from pathlib import Path

from vgpu_api.errors import SetupError

KUBERNETES = os.environ.get("VGPU_KUBERNETES_VERSION", "1.34")
CONTROL_PLANE = (f"kubernetes-server {KUBERNETES}.*", f"kubernetes-client {KUBERNETES}.*", "etcd")


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vgpu"


def folder_of(*packages: str) -> Path:
    return cache() / "+".join(package.replace(" ", "-").removesuffix(".*") for package in packages)


def are_cached(*packages: str) -> bool:
    return (folder_of(*packages) / ".complete").exists()


async def fetch(*packages: str) -> Path:
    """Returns the folder that holds the packages' programs."""
    prefix = folder_of(*packages)
    if not are_cached(*packages):
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (prefix.parent / ".lock").open("w") as lock:
            await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
            if not are_cached(*packages):
                await _install(prefix, packages)
    return prefix / "bin"


async def _install(prefix: Path, packages: tuple[str, ...]) -> None:
    """Installs in a process of its own, so that rattler's threads and memory end with it."""
    shutil.rmtree(prefix, ignore_errors=True)
    installer = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, prefix, *packages, stderr=asyncio.subprocess.PIPE
    )
    _, errors = await installer.communicate()
    if not are_cached(*packages):
        cause = (errors.decode(errors="replace").strip().splitlines() or ["it was interrupted"])[-1]
        raise SetupError(
            f"cannot fetch {', '.join(packages)} from conda-forge: {cause}. Check that "
            "conda.anaconda.org can be reached, with HTTPS_PROXY if need be, and try again"
        )


async def _main(prefix: str, *packages: str) -> None:
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)
    (Path(prefix) / ".complete").touch()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
