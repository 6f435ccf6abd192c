"""NVIDIA's two libraries as C stubs, for the real pynvml, the real loader and HAMi-core."""

import subprocess
from pathlib import Path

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
