"""The file in which HAMi-core's library keeps a container's limits and its processes' usage.

The library fills an empty one from the variables of the first process, which may have none or
wrong ones. It leaves a filled one alone, so the agent fills it first.
"""

import contextlib
import ctypes
import io
import os
import struct
from collections.abc import Callable, Sequence
from ctypes import c_char, c_int32, c_uint32, c_uint64
from pathlib import Path

from elftools.elf.elffile import ELFFile

from vgpu_agent.host import Host
from vgpu_api import variables
from vgpu_api.k8s.quantity import MIB
from vgpu_api.slices import Slice

# The second is where the library looks if no variable tells it.
PATHS_IN_CONTAINER = (variables.SHARED_REGION_PATH, "/tmp/cudevshr.cache")

_GPUS = 16
_PROCESSES = 1024
_PROCESS_BYTES = 1960
_TOTALS_OF_PROCESS = struct.Struct("8x" + "32xQ24x" * _GPUS)  # The bytes that it has of each GPU.
_MOST_WRITES = 4
_INITIALIZED = 19920718
_UNTHROTTLED = 100
_Semaphore = c_uint64 * 4
_UNLOCKED = _Semaphore(1, 128)  # As glibc's sem_init writes one that processes share.


class Layout(ctypes.Structure):
    """The region's structure in version 1.2, with the library's own names for the fields."""

    _fields_ = (
        ("initialized_flag", c_int32),
        ("major_version", c_uint32),
        ("minor_version", c_uint32),
        ("sm_init_flag", c_int32),
        ("owner_pid", c_uint64),
        ("sem", _Semaphore),
        ("device_num", c_uint64),
        ("uuids", c_char * 96 * _GPUS),
        ("limit", c_uint64 * _GPUS),
        ("sm_limit", c_uint64 * _GPUS),
        ("procs", c_char * _PROCESS_BYTES * _PROCESSES),
        ("proc_num", c_int32),
        ("utilization_switch", c_int32),
        ("recent_kernel", c_int32),
        ("priority", c_int32),
        ("last_kernel_time", c_uint64),
        ("sem_postinit", _Semaphore),
    )


def seed(slices: Sequence[Slice]) -> bytes:
    """What the library would write for these limits, before any process has used the GPU."""
    region = Layout(
        initialized_flag=_INITIALIZED,
        major_version=1,
        minor_version=2,
        sem=_UNLOCKED,
        limit=tuple(each.memory_mib * MIB for each in slices[:_GPUS]),
        sm_limit=(slices[0].cores or _UNTHROTTLED,) * _GPUS,
        utilization_switch=1,
        recent_kernel=2,
        priority=1,
        sem_postinit=_UNLOCKED,
    )
    return bytes(region)


def set_limits(
    path: Path, gpus: int, caps_at: Callable[[Sequence[int]], Sequence[Slice]]
) -> tuple[int, ...]:
    """Sets the limits that suit the library's own count of each GPU, and returns that, in MiB.

    It counts again after each write, in case an allocation has just got in under the old limit.
    """
    written = None
    with path.open("r+b", buffering=0) as file:
        for _ in range(_MOST_WRITES):
            caps = caps_at(counted := _counted(file.fileno(), gpus))
            if (limits := [each.memory_mib * MIB for each in caps[:_GPUS]]) == written:
                break
            os.pwrite(file.fileno(), struct.pack(f"{len(limits)}Q", *limits), Layout.limit.offset)
            written = limits
    return counted


def _counted(file: int, gpus: int) -> tuple[int, ...]:
    """The container can write the file, so it may hold anything, or be cut short."""

    def read(size: int, offset: int) -> bytes:
        return os.pread(file, size, offset).ljust(size, b"\0")

    (count,) = struct.unpack("i", read(4, Layout.proc_num.offset))
    slots = read(max(0, min(count, _PROCESSES)) * _PROCESS_BYTES, Layout.procs.offset)
    totals = [
        _TOTALS_OF_PROCESS.unpack_from(slots, at) for at in range(0, len(slots), _PROCESS_BYTES)
    ]
    sums = (sum(each[gpu] for each in totals) if gpu < _GPUS else 0 for gpu in range(gpus))
    return tuple(-(-total // MIB) for total in sums)


def is_open_in(pid: int, host: Host) -> bool:
    """The library keeps the file open in each process that it caps."""
    with contextlib.suppress(OSError):  # The process has ended.
        for descriptor in (host.proc / str(pid) / "fd").iterdir():
            with contextlib.suppress(OSError):  # It has just been closed.
                # A claim's region is replaced on the host while its containers run on.
                if str(descriptor.readlink()).removesuffix(" (deleted)") in PATHS_IN_CONTAINER:
                    return True
    return False


def can_seed_for(library: bytes) -> bool:
    """Whether the library has our layout. HAMi builds it with debug information, which says."""
    ours = {name: getattr(Layout, name).offset for name, *_ in Layout._fields_}
    try:
        return _layout_in(library) == (ours, ctypes.sizeof(Layout))
    except Exception:  # pyelftools raises errors of many kinds for a damaged file.
        return False


def _layout_in(library: bytes) -> tuple[dict[str, int], int] | None:
    """The offset of each field, and the size of the whole."""
    for unit in ELFFile(io.BytesIO(library)).get_dwarf_info().iter_CUs():
        for entry in unit.get_top_DIE().iter_children():
            if (name := entry.attributes.get("DW_AT_name")) and name.value == b"shared_region_t":
                struct = entry.get_DIE_from_attribute("DW_AT_type")
                fields = (member.attributes for member in struct.iter_children())
                offsets = {
                    field["DW_AT_name"].value.decode(): field["DW_AT_data_member_location"].value
                    for field in fields
                }
                return offsets, struct.attributes["DW_AT_byte_size"].value
    return None
