"""Where things are on the node, seen from inside the agent's container."""

import dataclasses
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

GKE_DRIVER = PurePosixPath("/home/kubernetes/bin/nvidia")
GKE_DRIVER_IN_CONTAINER = "/usr/local/nvidia"
CDI_FOLDER = "/run/cdi"  # For the specs that last until a reboot.
CONTROL_DEVICES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
_GPU_OPERATOR_DRIVER = PurePosixPath("/run/nvidia/driver")
_GPU_OPERATOR_CHECKS = "/run/nvidia/validations"
_MOST_LINKS = 8
_PCIE_ROOT = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_MULTIARCH_FOLDER = f"usr/lib/{platform.machine()}-linux-gnu"
_LIBRARY_FOLDERS = (
    "usr/lib64",
    f"{_MULTIARCH_FOLDER}/nvidia/current",
    _MULTIARCH_FOLDER,
    "lib64",
    "usr/lib",  # After the others, since Red Hat keeps its 32-bit libraries here.
    "usr/lib/nvidia/tesla",  # Bottlerocket.
    "usr/local/glibc/usr/lib",  # Talos.
    "usr/local/lib",
)


@dataclasses.dataclass(frozen=True)
class Driver:
    """An installation of NVIDIA's driver."""

    root: PurePosixPath  # On the host.
    library: Path | None  # As we see it. None leaves the search to the dynamic loader.


@dataclasses.dataclass(frozen=True)
class Host:
    """The node's file systems, as they are mounted in the agent's container."""

    root: Path = Path("/")
    driver_root: PurePosixPath | None = None
    proc: Path = Path("/proc")

    def path(self, on_host: str | PurePosixPath) -> Path:
        return self.root / PurePosixPath(on_host).relative_to("/")

    def drivers(self) -> Iterator[Driver]:
        """Each place that has NVML, the likeliest first. A driver can come after we start."""
        usual = [_GPU_OPERATOR_DRIVER, GKE_DRIVER, PurePosixPath("/")]
        for root in [self.driver_root] if self.driver_root else usual:
            for folder in _LIBRARY_FOLDERS:
                library = self._resolve_links(root / folder / "libnvidia-ml.so.1")
                if library.is_file():
                    yield Driver(root, library)

    def driver(self) -> Driver:
        return next(self.drivers(), Driver(self.driver_root or PurePosixPath("/"), None))

    def _resolve_links(self, on_host: PurePosixPath) -> Path:
        """Follows absolute links within the host's root. The kernel would follow them in ours."""
        path = self.path(on_host)
        for _ in range(_MOST_LINKS):
            if path.is_symlink() and (target := path.readlink()).is_absolute():
                path = self.path(str(target))
        return path

    def has_gpu_operator(self) -> bool:
        return self.path(_GPU_OPERATOR_CHECKS).is_dir()

    def awaits_gpu_operator(self) -> bool:
        toolkit_ready = self.path(f"{_GPU_OPERATOR_CHECKS}/toolkit-ready")
        return self.has_gpu_operator() and not toolkit_ready.exists()

    def boot_id(self) -> str:
        return (self.proc / "sys/kernel/random/boot_id").read_text().strip()

    def numa_node(self, bus_id: str) -> int | None:
        try:
            node = int((self._pci_device(bus_id) / "numa_node").read_text())
        except (OSError, ValueError):
            return None
        return node if node >= 0 else None

    def pcie_root(self, bus_id: str) -> str:
        """Such as pci0000:00, which is how DRA drivers say where their devices are."""
        try:
            parts = self._pci_device(bus_id).readlink().parts
        except OSError:
            return ""
        return next(filter(_PCIE_ROOT.fullmatch, parts), "")

    def _pci_device(self, bus_id: str) -> Path:
        """NVML writes the PCI domain with eight digits, and Linux with four."""
        return self.path(f"/sys/bus/pci/devices/{bus_id[-12:].lower()}")
