"""How the container runtime and NVIDIA's container toolkit are set up on this node."""

import contextlib
import re

from vgpu_agent.host import Host
from vgpu_api.k8s.objects import Condition

_RUNTIME_FILES = (
    "etc/containerd/config.toml",
    "etc/containerd/conf.d/*.toml",
    "var/lib/rancher/*/agent/etc/containerd/config.toml",
    "etc/crio/crio.conf",
    "etc/crio/crio.conf.d/*",
)
# The GPU Operator's toolkit, where there is one, is used in place of the host's.
_TOOLKIT_FILES = (
    "usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",
    "etc/nvidia-container-runtime/config.toml",
)
_TRUSTS_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"


class RuntimeSettings:
    """A snapshot of the configuration files of the runtime and the toolkit."""

    def __init__(self, host: Host) -> None:
        self._runtimes = _read(host, _RUNTIME_FILES)
        self._toolkit_file, self._toolkit = next(
            iter(_read(host, _TOOLKIT_FILES).items()), (f"/{_TOOLKIT_FILES[-1]}", "")
        )

    @property
    def enables_cdi(self) -> bool:
        """containerd 1.7 needs this setting, which the GPU Operator makes."""
        return any(_sets(text, "enable_cdi", "true") for text in self._runtimes.values())

    @property
    def disables_cdi(self) -> bool:
        """A file that containerd 1.7 generated says so, and goes on saying it to containerd 2."""
        texts = self._runtimes.values()
        return not self.enables_cdi and any(_sets(text, "enable_cdi", "false") for text in texts)

    @property
    def has_nvidia_runtime(self) -> bool:
        return bool(self._toolkit) or any("nvidia" in text for text in self._runtimes.values())

    @property
    def has_another_default(self) -> bool:
        """Only containerd is judged, since CRI-O can have NVIDIA's hook without its runtime."""
        files = self._runtimes.keys()
        only_containerd = bool(files) and all("containerd" in path for path in files)
        return only_containerd and not self._making_nvidia_default()

    @property
    def needs_cdi(self) -> bool:
        """By default, the GPU Operator's runtime fails a container that names a single GPU."""
        return _sets(self._toolkit, "mode", "cdi") and _sets(
            self._toolkit, "default-kind", "management.nvidia.com/gpu"
        )

    @property
    def leak(self) -> Condition | None:
        """CUDA's images set NVIDIA_VISIBLE_DEVICES=all, and NVIDIA's runtime obeys by default."""
        leaky = self._making_nvidia_default()
        if not leaky or _sets(self._toolkit, _TRUSTS_VARIABLE, "false"):
            return None
        message = (
            f"{leaky[0]} makes NVIDIA's runtime the default, so a CUDA image that asks for no GPU "
            f"sees them all; in {self._toolkit_file}, set {_TRUSTS_VARIABLE} = false and "
            "accept-nvidia-visible-devices-as-volume-mounts = true"
        )
        return Condition("RuntimeLeak", "True", "DefaultRuntime", message)

    def _making_nvidia_default(self) -> list[str]:
        key = "default_runtime(_name)?"
        return [path for path, text in self._runtimes.items() if _sets(text, key, "nvidia")]


def _sets(toml: str, key: str, value_start: str) -> bool:
    """Looks in every table, since each version of containerd has its own."""
    setting = rf"""^[ \t]*{key}\s*=\s*["']?{re.escape(value_start)}"""
    return bool(re.search(setting, toml, re.MULTILINE))


def _read(host: Host, patterns: tuple[str, ...]) -> dict[str, str]:
    """The text of each matching file, by its path on the host."""
    found = {}
    for path in (path for pattern in patterns for path in sorted(host.root.glob(pattern))):
        with contextlib.suppress(OSError):
            found[f"/{path.relative_to(host.root)}"] = path.read_text(errors="replace")
    return found
