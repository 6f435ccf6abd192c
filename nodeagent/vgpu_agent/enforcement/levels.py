"""Which way of holding containers to their slices this node has."""

from collections.abc import Sequence

from vgpu_agent.enforcement.driver_limits import DriverLimits
from vgpu_agent.enforcement.libraries import Libraries
from vgpu_agent.node.view import NodeView
from vgpu_api.k8s.objects import Condition
from vgpu_api.slices import Slice
from vgpu_api.vgpunodes import UNKNOWN_LIBRARY, Enforcement


class Levels:
    """Says which level of enforcement works. `libraries` is None where preloading is off."""

    def __init__(self, node: NodeView, driver: DriverLimits, libraries: Libraries | None) -> None:
        self._node = node
        self._driver = driver
        self._libraries = libraries

    @property
    def best(self) -> Enforcement:
        if self._driver.active:
            return Enforcement.DRIVER
        return Enforcement.PRELOAD if self._library else Enforcement.WATCHDOG

    @property
    def shortfall(self) -> Condition | None:
        """What was asked for and is missing."""
        missing = {}
        if self._libraries and self._library and not self._libraries.can_seed_for(self._library):
            missing[UNKNOWN_LIBRARY] = (
                "HAMi-core's library is of an unknown version or damaged, so the cap may not "
                "hold, as with a cleared environment; use the chart's default preload.image"
            )
        if self._node.profile.driver_limits and (obstacle := self._driver.obstacle):
            missing["DriverLimits"] = f"not enforcing driver limits: {obstacle}"
        if self._libraries and not self._library:
            missing["LibraryMissing"] = (
                f"not enforcing by preload: {self._libraries.delivered} is missing or no library; "
                "check the vgpu-preload DaemonSet"
            )
        if not missing:
            return None
        return Condition("NotEnforcing", "True", next(iter(missing)), "; ".join(missing.values()))

    def library_for(self, slices: Sequence[Slice]) -> str:
        """The driver caps only memory, so a share of compute still needs the library."""
        throttled = any(0 < each.cores < 100 for each in slices)
        return self._library if throttled or not self._driver.active else ""

    @property
    def _library(self) -> str:
        return self._libraries.current if self._libraries else ""
