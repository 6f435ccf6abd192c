"""Containers under the real runc, with exactly what the agent hands over.

This machine's own files stand for the image and for the libraries that NVIDIA's runtime brings.
The root is read-only, the user is not root, and PIDs and the cgroup are the container's own.
"""

import asyncio
import itertools
import json
import os
import subprocess
from pathlib import Path

from tests.support.chart import REPO

_NOT_IN_THE_IMAGE = {Path("/", name) for name in ("dev", "proc", "run", "sys", "tmp", "var")}
_IMAGE_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/dev/shm", "TMPDIR": "/dev/shm"}
_NOBODY = 65534
_serial = itertools.count()


class Container:
    runtime = ("runc",)

    def __init__(self, folder, container_id, response, *, driver):
        """`driver` is the folder of libcuda.so.1 and libnvidia-ml.so.1."""
        self.env = dict(response.envs)
        self._id = container_id
        self._response = response
        self._driver = driver
        self._bundle = folder / f"container-{next(_serial)}"
        self._runc = [*self.runtime, f"--root={folder / 'runc'}"]
        self._children = []

    def start(self):
        root = self._bundle / "rootfs"
        root.mkdir(parents=True)
        (self._bundle / "config.json").write_text(json.dumps(self._config(root)))
        with (self._bundle / "log").open("w") as log:
            command = [*self._runc, "create", f"--bundle={self._bundle}", self._id]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        assert done.returncode == 0, (self._bundle / "log").read_text()
        subprocess.run([*self._runc, "start", self._id], check=True)
        return self

    async def exec(self, *command, env):
        """Starts a process that has only these variables, and pipes for its input and output."""
        spec = self._bundle / f"process-{next(_serial)}.json"
        spec.write_text(json.dumps(_process(command, env)))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = await asyncio.create_subprocess_exec(
            *self._runc, "exec", f"--process={spec}", self._id, **pipes
        )
        self._children.append(child)
        return child

    async def kill(self):
        subprocess.run([*self._runc, "delete", "--force", self._id], check=True)
        await asyncio.gather(*(child.communicate() for child in self._children))
        self._children.clear()

    def _bring_driver(self):
        """Returns the mounts that bring it, and the other paths that the image must leave free."""
        # As NVIDIA's runtime does, so that the loader needs no variable to find the driver.
        cache = self._bundle / "ld.so.cache"
        subprocess.run(["ldconfig", "-X", "-i", "-C", cache, self._driver], check=True)
        return [bind(self._driver, self._driver), bind(cache, "/etc/ld.so.cache")], []

    def _config(self, root):
        driver, left_free = self._bring_driver()
        handed_over = (
            bind(m.host_path, m.container_path, m.read_only) for m in self._response.mounts
        )
        given = [bind(REPO, REPO), *driver, *handed_over]
        mount_points = [*(each["destination"] for each in given), *left_free]
        devices = [_device(each) for each in self._response.devices]
        cdi = [each.name for each in self._response.cdi_devices]
        mounts = [
            {"destination": "/proc", "type": "proc"},
            {"destination": "/dev", "type": "tmpfs", "options": ["mode=755"]},
            {"destination": "/dev/shm", "type": "tmpfs"},
            {"destination": "/sys", "type": "sysfs", "options": ["ro"]},
            *_image(Path("/"), root, list(map(Path, mount_points))),
            *given,
        ]
        return {
            "ociVersion": "1.0.2",
            "root": {"path": str(root), "readonly": True},
            "annotations": {"cdi.k8s.io/vgpu": ",".join(cdi)} if cdi else {},
            "process": _process(["sleep", "infinity"], self.env),
            "mounts": [{"source": "none"} | mount for mount in mounts],
            "linux": {
                "cgroupsPath": f"/vgpu-test-{self._id}",
                "namespaces": [{"type": kind} for kind in ("pid", "ipc", "mount", "network")],
                "devices": devices,
                "resources": {
                    "devices": [{"allow": False, "access": "rwm"}]
                    + [each | {"allow": True, "access": "rw"} for each in devices]
                },
            },
        }


def _process(command, env):
    # It may read everything, since this machine's Python can lie in root's home.
    reads = ["CAP_DAC_READ_SEARCH"]
    kinds = ("ambient", "bounding", "effective", "inheritable", "permitted")
    return {
        "args": list(map(str, command)),
        "env": [f"{name}={value}" for name, value in (_IMAGE_ENV | env).items()],
        "cwd": str(REPO),
        "user": {"uid": _NOBODY, "gid": _NOBODY},
        "capabilities": dict.fromkeys(kinds, reads),
    }


def _image(folder, root, mount_points):
    """A folder that holds a mount point is made anew, so that runc can add that point to it."""
    for path in sorted(set(folder.iterdir()) - _NOT_IN_THE_IMAGE - set(mount_points)):
        inside = root / path.relative_to("/")
        if path.is_symlink():
            inside.symlink_to(path.readlink())
        elif any(path in point.parents for point in mount_points):
            inside.mkdir()
            yield from _image(path, root, mount_points)
        else:
            yield bind(path, path)


def bind(source, destination, read_only=True):
    options = ["rbind", "ro" if read_only else "rw"]
    return {"destination": str(destination), "source": str(source), "options": options}


def _device(spec):
    number = Path(spec.host_path).stat().st_rdev
    numbers = {"major": os.major(number), "minor": os.minor(number)}
    return {"path": spec.container_path, "type": "c", "fileMode": 0o666, **numbers}
