"""The few calls of CUDA's driver API that the probe makes."""

import ctypes
import uuid

from vgpu_api.k8s.quantity import MIB
from vgpu_cli.doctor.probe.sighting import Failure

_LIBRARY = "libcuda.so.1"


class CudaError(Exception):
    """A CUDA call that failed, or a library that did not load."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Cuda:
    """CUDA's driver library, loaded and initialised.

    Nothing needs closing: the driver frees the context and the memory when the process ends.
    """

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_LIBRARY)
        except OSError as error:
            raise CudaError(Failure("dlopen", str(error))) from None
        self._call("cuInit", 0)

    def gpus(self) -> list[str]:
        """Returns the UUIDs of the visible GPUs, as NVML writes them."""
        count, found = ctypes.c_int(), []
        self._call("cuDeviceGetCount", ctypes.byref(count))
        for index in range(count.value):
            raw = ctypes.create_string_buffer(16)
            self._call("cuDeviceGetUuid", raw, self._device(index))
            found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
        return found

    def open_context(self) -> None:
        context = ctypes.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device(0))
        self._call("cuCtxSetCurrent", context)

    def allocate(self, mib: int) -> None:
        self._call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(mib * MIB))

    def _device(self, index: int) -> ctypes.c_int:
        device = ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), index)
        return device

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(name))
            message = name.value.decode() if name.value else f"error {code}"
            raise CudaError(Failure(function, message, code))
