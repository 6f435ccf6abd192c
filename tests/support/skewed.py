"""`python -m tests.support.skewed SECONDS ARGS...` is `vgpu ARGS...` with a wrong clock."""

import datetime
import runpy
import sys
import time


def shift_clock(seconds):
    true_ns = time.time_ns

    class Shifted(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.fromtimestamp(time.time(), tz)

    time.time_ns = lambda: true_ns() + seconds * 10**9
    time.time = lambda: time.time_ns() / 10**9
    datetime.datetime = Shifted


if __name__ == "__main__":
    shift_clock(int(sys.argv.pop(1)))
    runpy.run_module("vgpu_cli", run_name="__main__")
