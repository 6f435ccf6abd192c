"""`python -m tests.soak.odd_agent SECONDS FACTOR ARGUMENTS...` is `vgpu ARGUMENTS...`.

Its clock is out by so many seconds. When it is stopped, it waits so many times as long as usual.
"""

import datetime
import runpy
import sys
import time
import types

from grpc.aio import _utils


def shift_clock(seconds):
    true_ns = time.time_ns

    class Shifted(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.fromtimestamp(time.time(), tz)

    # gRPC hands its deadlines to C code, whose clock cannot be shifted from here.
    _utils.time = types.SimpleNamespace(time=time.time)
    time.time_ns = lambda: true_ns() + seconds * 10**9
    time.time = lambda: time.time_ns() / 10**9
    datetime.datetime = Shifted


def prolong_drain(factor):
    from vgpu_agent import draining  # Only once the clock is shifted.

    for name in "_WAIT_FOR_OPERATOR_S", "_QUIET_S", "_LONGEST_S":
        setattr(draining, name, factor * getattr(draining, name))


if __name__ == "__main__":
    if seconds := int(sys.argv.pop(1)):
        shift_clock(seconds)
    prolong_drain(float(sys.argv.pop(1)))
    runpy.run_module("vgpu_cli", run_name="__main__")
