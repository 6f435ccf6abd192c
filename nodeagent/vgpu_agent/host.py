"""Where things are on the node, seen from inside the agent's container."""

import dataclasses
from pathlib import Path, PurePosixPath

GKE_DRIVER = PurePosixPath("/home/kubernetes/bin/nvidia")
_GPU_OPERATOR_DRIVER = PurePosixPath("/run/nvidia/driver")
_LIBRARY_FOLDERS = (
    "usr/lib64",
    "usr/lib/*-linux-gnu/nvidia/current",
    "usr/lib/*-linux-gnu",
    "lib64",
)


@dataclasses.dataclass(frozen=True)
class Driver:
    root: PurePosixPath  # On the host.
    library: Path | None  # As we see it. None leaves the search to the dynamic loader.


@dataclasses.dataclass(frozen=True)
class Host:
    root: Path = Path("/")
    driver_root: PurePosixPath | None = None
    proc: Path = Path("/proc")

    def path(self, on_host: str | PurePosixPath) -> Path:
        return self.root / PurePosixPath(on_host).relative_to("/")

    def driver(self) -> Driver:
        """Looked up anew each time, because a driver can be installed after we start."""
        usual = [_GPU_OPERATOR_DRIVER, GKE_DRIVER, PurePosixPath("/")]
        for root in [self.driver_root] if self.driver_root else usual:
            for folder in _LIBRARY_FOLDERS:
                for library in sorted(self.path(root).glob(f"{folder}/libnvidia-ml.so.1")):
                    if library.exists():
                        return Driver(root, library)
        return Driver(self.driver_root or PurePosixPath("/"), None)

    def boot_id(self) -> str:
        return (self.proc / "sys/kernel/random/boot_id").read_text().strip()

    def numa_node(self, bus_id: str) -> int | None:
        """NVML writes the PCI domain with eight digits, and Linux with four."""
        try:
            node = int(
                self.path(f"/sys/bus/pci/devices/{bus_id[-12:].lower()}/numa_node").read_text()
            )
        except (OSError, ValueError):
            return None
        return node if node >= 0 else None
