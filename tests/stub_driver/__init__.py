"""NVIDIA's two libraries as C stubs, for the real pynvml, the real loader and HAMi-core."""

import ctypes
import subprocess
from pathlib import Path

from vgpu_agent.enforcement.shared_region import Layout

_SOURCES = {"libcuda.so.1": "cuda.c", "libnvidia-ml.so.1": "nvml.c"}


def build(root):
    """Installs them under `root` as a driver would be, and returns their folder."""
    folder = root / "usr/lib64"
    folder.mkdir(parents=True)
    (folder / "gpu").touch()
    for name, source in _SOURCES.items():
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{name}"]
        subprocess.run(
            ["cc", *flags, "-o", folder / name, Path(__file__).with_name(source)], check=True
        )
    return folder


def build_empty_libvgpu(path, *, flags=("-g",), change=("", "")):
    """It loads, does nothing, and declares HAMi-core's shared region, with one `change` of text."""
    fields = (f"char {name}[{ctypes.sizeof(kind)}];" for name, kind in Layout._fields_)
    source = f"typedef struct {{{' '.join(fields)}}} shared_region_t; shared_region_t *region;"
    command = ["cc", "-shared", *flags, "-xc", "-", "-o", path]
    subprocess.run(command, input=source.replace(*change), text=True, check=True)
