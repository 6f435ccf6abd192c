"""The one import of pynvml. Everything else calls it through a `Library`, real or simulated."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")

Library = Any
"""The pynvml module, or the simulator."""
Handle = Any

api: Any = pynvml
"""For constants and structures, which the simulator shares."""
NvmlError: Any = pynvml.NVMLError

# The GPU or its driver lacks the feature, or we lack the privilege. None is a fault.
UNAVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
CODES: dict[str, int] = {"SUCCESS": pynvml.NVML_SUCCESS} | {
    name.removeprefix("NVML_ERROR_"): code
    for name, code in vars(pynvml).items()
    if name.startswith("NVML_ERROR_")
}
_NAMES = {code: f"NVML_ERROR_{name}" for name, code in CODES.items()}


def real(*paths: Path | None) -> Library:
    """Takes the first that loads. Without a path, pynvml asks the dynamic loader."""
    failures = []
    for path in filter(None, paths):
        if pynvml.nvmlLib is None:
            try:
                pynvml.nvmlLib = ctypes.CDLL(str(path))
            except OSError as error:
                failures.append(error)
    if failures and pynvml.nvmlLib is None:
        raise NvmlError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND) from failures[0]
    return pynvml


def name_of(error: Any) -> str:
    return _NAMES.get(error.value, f"NVML error {error.value}")


def optional(call: Callable[..., T], *arguments: object) -> T | None:
    """None where the feature is unavailable."""
    try:
        return call(*arguments)
    except NvmlError as error:
        if error.value not in UNAVAILABLE:
            raise
        return None


def attempt(call: Callable[..., T], *arguments: object) -> T | None:
    """None on any error, for facts that we can do without."""
    try:
        return call(*arguments)
    except (NvmlError, pynvml.NVMLLibraryMismatchError):
        return None


def address_of(handle: Handle) -> int | None:
    """Two handles of one GPU are different objects that point to the same place."""
    return ctypes.cast(handle, ctypes.c_void_p).value
