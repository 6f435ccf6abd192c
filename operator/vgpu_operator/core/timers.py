"""Everything that the planner does after a delay. It reads only the clocks that it is given."""

import math
from collections.abc import Callable, Hashable


class Timers:
    """Actions that are due at some time, each under a key that can move or cancel it."""

    def __init__(self, clock: Callable[[], float], server_clock: Callable[[], float]) -> None:
        self.now = clock
        self.server_time = server_clock
        """Seconds since the epoch on the API server. Only this compares with a timestamp."""
        self.due = math.inf
        """No action is due before this time."""
        self._actions: dict[Hashable, tuple[float, Callable[[], object]]] = {}

    def at(self, time: float, key: Hashable, action: Callable[[], object]) -> None:
        self._actions[key] = time, action
        self.due = min(self.due, time)

    def after(self, seconds: float, key: Hashable, action: Callable[[], object]) -> None:
        self.at(self.now() + seconds, key, action)

    def at_server_time(self, time: float, key: Hashable, action: Callable[[], object]) -> None:
        self.after(time - self.server_time(), key, action)

    def cancel(self, key: Hashable) -> None:
        self._actions.pop(key, None)

    def run_due(self) -> bool:
        """Returns False where nothing can have been due."""
        if (now := self.now()) < self.due:
            return False
        for key, timer in [each for each in self._actions.items() if each[1][0] <= now]:
            if self._actions.get(key) is timer:  # An earlier action may have moved or cancelled it.
                self._actions.pop(key)[1]()
        self.due = min((time for time, _ in self._actions.values()), default=math.inf)
        return True
