"""Our copies of HAMi-core's library.

Each version has a file of its own, so a running container's copy never changes.
"""

import hashlib
import shutil
from collections.abc import Collection
from pathlib import Path

from vgpu_agent import state
from vgpu_agent.enforcement import shared_region, side_effects

_ELF = b"\x7fELF"


class Libraries:
    """The versions of the library that are in use. Each is known by the name of its file."""

    def __init__(self, state_dir: Path) -> None:
        self.delivered = state_dir / "delivered" / "libvgpu.so"
        """Where the installer puts the library, by renaming a finished copy."""
        self.current = ""
        """The version for new containers. Empty where there is none."""
        self.folder = state_dir / "libraries"
        self._stamp: tuple[int, int] | None = None
        self._seedable: dict[str, bool] = {}

    def refresh(self) -> None:
        try:
            found = self.delivered.stat()
            stamp = found.st_ino, found.st_mtime_ns
            if stamp != self._stamp or not (self.folder / self.current).exists():
                self.current, self._stamp = self._adopt(self.delivered.read_bytes()), stamp
        except OSError:
            self.current, self._stamp = "", None

    def can_seed_for(self, version: str) -> bool:
        if version not in self._seedable:
            try:
                content = (self.folder / version).read_bytes()
            except OSError:
                return False
            self._seedable[version] = shared_region.can_seed_for(content)
        return self._seedable[version]

    def restore(self, version: str) -> None:
        """The current version stands in for one whose file is gone."""
        if not (missing := self.folder / version).is_file() and self.current:
            missing.hardlink_to(self.folder / self.current)

    def keep_only(self, in_use: Collection[str]) -> None:
        for library in self.folder.glob("*.so"):
            if library.name != self.current and library.name not in in_use:
                shutil.rmtree(library) if library.is_dir() else library.unlink()

    def _adopt(self, content: bytes) -> str:
        """Keeps a copy and returns its name, or none for a file that the loader would skip."""
        if not content.startswith(_ELF):
            return ""
        if shared_region.can_seed_for(content):
            content = side_effects.remove_from(content)
        path = self.folder / f"libvgpu-{hashlib.sha256(content).hexdigest()[:16]}.so"
        if not path.exists():
            self.folder.mkdir(exist_ok=True)
            state.write_atomically(path, content)
        return path.name
