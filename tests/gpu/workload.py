"""A tenant's process. Each line of input calls a method of one class, and gets a line back.

It runs inside a container, on a Python that need have nothing of this project installed.
"""

import ctypes
import json
import os
import signal
import sys
import time

MIB = 2**20
_OUT_OF_MEMORY = 2


class DriverApi:
    """Needs no more than the driver's own library."""

    def __init__(self):
        self._held, self._signals = [], []
        os.umask(0o027)
        for number in signal.SIGUSR1, signal.SIGUSR2:
            signal.signal(number, lambda number, frame: self._signals.append(number))
        self._cuda = cuda = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert cuda.cuCtxSetCurrent(context) == 0

    def allocate(self, mib):
        address = ctypes.c_uint64()
        result = self._cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(int(mib * MIB)))
        assert result in (0, _OUT_OF_MEMORY), result
        if not result:
            self._held.append(address)
        return not result

    def fill(self):
        """Allocates until it is refused. Only for a process that has a cap."""
        for mib in 1024, 128, 20:
            while self.allocate(mib):
                pass

    def release(self):
        while self._held:
            assert self._cuda.cuMemFree_v2(self._held.pop()) == 0

    def enlarge_stacks(self):
        """To 8 KiB for each thread, as a kernel with large local arrays does."""
        assert self._cuda.cuCtxSetLimit(0, ctypes.c_size_t(8192)) == 0

    def umask(self):
        return os.umask(0)

    def signals_heard(self):
        for number in signal.SIGUSR1, signal.SIGUSR2:
            signal.raise_signal(number)
        return len(self._signals)

    def memory(self):
        """The MiB that are used, and that there are, as the process sees them."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        assert self._cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        return (total.value - free.value) // MIB, total.value // MIB


class PyTorch(DriverApi):
    def __init__(self):
        import torch

        from tests.gpu import jobs

        self._torch, self._jobs, self._steps = torch, jobs, {}
        self._held = [torch.zeros(1, device="cuda")]
        self._cuda = ctypes.CDLL("libcuda.so.1")

    def allocate(self, mib):
        torch = self._torch
        try:
            self._held.append(torch.ones(int(mib * MIB), dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            return False
        assert self._held[-1][-1].item() == 1
        return True

    def release(self):
        self._held.clear()
        self._torch.cuda.empty_cache()

    def run(self, job, seconds):
        """Repeats a job's step, at least once, and returns the steps a second."""
        if job not in self._steps:
            self._steps[job] = getattr(self._jobs, job)()
        began, steps = time.monotonic(), 0
        while not steps or time.monotonic() - began < seconds:
            self._steps[job]()
            self._torch.cuda.synchronize()
            steps += 1
        return steps / (time.monotonic() - began)


if __name__ == "__main__":
    process = {"driver": DriverApi, "pytorch": PyTorch}[sys.argv[1]]()
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(process, method)(*arguments)), flush=True)
