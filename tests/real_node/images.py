"""Builds the product's image and those around it, with no image registry."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests import stub_driver
from tests.gpu.machine import LIBVGPU
from tests.support.chart import REPO, plain_objects
from vgpu_cli.local import programs

BUSYBOX = "busybox:test"

_C_LIBRARY = ("c", "dl", "m", "pthread", "resolv", "rt", "util")
# pip must reach its index the way that it does on the host.
_PIP = {key: value for key, value in os.environ.items() if key.startswith("PIP_")}


def product():
    return _container_of("vgpu-agent")["image"]


@functools.cache
def library():
    """What the preload image holds: HAMi-core's library, or one that loads and does nothing."""
    if LIBVGPU:
        return Path(LIBVGPU).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "empty.so")
        stub_driver.build_empty_libvgpu(built)
        return built.read_bytes()


async def build(folder):
    """Returns the images' archives."""
    version = re.search(r"ARG BASE=python:([\d.]+)", (REPO / "Dockerfile").read_text())[1]
    python = (await programs.fetch(f"python {version}.*", "libstdcxx")).parent
    preload = _container_of("vgpu-preload")
    path = next(each["value"] for each in preload["env"] if each["name"] == "LIBRARY")
    builder = _Builder(folder)

    root = folder / "root"
    _add_busybox(root)
    # CUDA's images set this variable, which shows a container every GPU.
    builder.pack(BUSYBOX, root, "ENV NVIDIA_VISIBLE_DEVICES=all", 'CMD ["sleep", "inf"]')
    _place(root, path).write_bytes(library())
    builder.pack(preload["image"], root)

    _add_python(root, python)
    builder.pack("base", root, *(f'ENV {key}="{value}"' for key, value in _PIP.items()))
    around = [builder.export(name) for name in (BUSYBOX, preload["image"])]
    return [*around, build_product(folder, product(), REPO)]


def build_product(folder, name, source):
    """From the Dockerfile of `source`, on the base that `build` left in `folder`."""
    files = {path for path in (*_PIP.values(), "/etc/pip.conf") if _is_host_path(path)}
    volumes = [f"--volume={path}:{path}:ro" for path in files]
    builder = _Builder(folder)
    builder.build(name, source, "--build-arg=BASE=base", *volumes)
    return builder.export(name)


class _Builder:
    def __init__(self, folder):
        self._folder = folder
        self._storage = folder / "storage"
        self._storage.mkdir(parents=True, exist_ok=True)

    def pack(self, name, root, *instructions):
        recipe = self._folder / "Containerfile"
        lines = ["FROM scratch", "COPY . /", "ENV PATH=/usr/local/bin:/bin", *instructions]
        recipe.write_text("\n".join(lines))
        self.build(name, root, f"--file={recipe}")

    def build(self, name, context, *flags):
        self._buildah("bud", "--isolation=chroot", "--pull-never", f"--tag={name}", *flags, context)

    def export(self, name):
        archive = self._folder / f"{re.sub('[/:]', '-', name)}.tar"
        self._buildah("push", "--quiet", name, f"docker-archive:{archive}:{name}")
        return archive

    def _buildah(self, *arguments):
        # It keeps a cache under /var/lib, whatever its --root.
        private = ["unshare", "--mount", "sh", "-ec", 'mount --bind "$0" /var/lib; exec "$@"']
        buildah = ["buildah", "--storage-driver=vfs", "--root=/var/lib/a", "--runroot=/var/lib/b"]
        subprocess.run([*private, self._storage, *buildah, *arguments], check=True)


def _container_of(daemonset):
    (found,) = (o for o in plain_objects("DaemonSet") if o["metadata"]["name"] == daemonset)
    return found["spec"]["template"]["spec"]["containers"][0]


def _is_host_path(text):
    return text.startswith("/") and Path(text).exists()


def _place(root, path):
    place = root / str(path).lstrip("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _add_busybox(root):
    busybox = shutil.copy(shutil.which("busybox"), _place(root, "/bin/busybox"))
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()):
        if applet != "busybox":
            (root / "bin" / applet).symlink_to("busybox")
    (root / "tmp").mkdir()


def _add_python(root, prefix):
    """conda-forge's Python needs only the host's C library."""
    unused = shutil.ignore_patterns("include", "share", "conda-meta", "*.a")
    shutil.copytree(prefix, root / "usr/local", symlinks=True, ignore=unused)
    linked = subprocess.check_output(["ldd", prefix / "bin/python3"], text=True)
    loader = re.search(r"/\S+/ld-linux\S+", linked)[0]
    folder = Path(re.search(r"(/\S+)/libc\.so", linked)[1])
    for file in loader, *(file for name in _C_LIBRARY for file in folder.glob(f"lib{name}.so.?")):
        shutil.copy(file, _place(root, file))
