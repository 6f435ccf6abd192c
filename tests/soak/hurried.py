"""`python -m tests.soak.hurried ARGUMENTS...` is `vgpu ARGUMENTS...` with shorter waits.

SIGUSR1 restores those that end something, so that no timer hides a fault while the cluster rests.
"""

import gc
import importlib
import runpy
import signal
import threading
import time
from unittest import mock

_CORE = "vgpu_operator.core"
_COLLECT_EVERY_S = 60
_FOR_THE_WHOLE_RUN_S = {
    "nominations.starvation.STARVED_AFTER_S": 3,
    "nominations.growth_fences.STARVED_AFTER_S": 3,
    "moves.open_moves.PATIENCE_S": 15,
    "model.moves.PERIOD_S": 20,
    "nominations.replacements.KEPT_S": 3,
    "queue.broken_gangs.PATIENCE_S": 2,
    "queue.partial_gangs.PATIENCE_S": 10,
}
_UNTIL_THE_SIGNAL_S = {
    "nominations.starvation.LIFETIME_S": 8,
    "nominations.growth_fences.LIFETIME_S": 8,
    "nominations.nominator.PATIENCE_S": 4,
    "cache.queue_usage.SHELTER_S": 3,
}


def shorten(waits):
    """Raises where a constant has been renamed."""
    patches = [mock.patch(f"{_CORE}.{name}", seconds) for name, seconds in waits.items()]
    for patch in patches:
        patch.start()
    return patches


def collect_garbage():
    """The operator seldom makes a full collection, and what awaits one would look like a leak."""
    while True:
        time.sleep(_COLLECT_EVERY_S)
        print(f"collected {gc.collect()} objects", flush=True)


def tell_of_assumed_pods():
    """A pod is a neighbour once it is assumed, yet no link sees it if no Binding follows."""
    binder = importlib.import_module("vgpu_operator.actions.binding").Binder
    bind = binder.bind

    def tell_and_bind(self, decision):
        for _, each in decision.placements:
            print(f"assumed {each.uid} on {each.node} at {time.monotonic()}", flush=True)
        bind(self, decision)

    binder.bind = tell_and_bind


if __name__ == "__main__":
    importlib.import_module(f"{_CORE}.planner")  # Or a later import would copy a shortened wait.
    shorten(_FOR_THE_WHOLE_RUN_S)
    passing = shorten(_UNTIL_THE_SIGNAL_S)
    tell_of_assumed_pods()
    signal.signal(signal.SIGUSR1, lambda *_: [patch.stop() for patch in passing])
    threading.Thread(target=collect_garbage, daemon=True).start()
    runpy.run_module("vgpu_cli", run_name="__main__")
