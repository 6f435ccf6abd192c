"""The file in which HAMi-core's library keeps a container's limits and its processes' usage.

The library fills an empty one from the variables of the first process, which may have none or
wrong ones. It leaves a filled one alone, so the agent fills it first.
"""

import contextlib
import ctypes
import io
from collections.abc import Sequence
from ctypes import c_char, c_int32, c_uint32, c_uint64

from elftools.elf.elffile import ELFFile

from vgpu_agent.host import Host
from vgpu_api import variables
from vgpu_api.k8s.quantity import MIB
from vgpu_api.slices import Slice

# The second is where the library looks if no variable tells it.
PATHS_IN_CONTAINER = (variables.SHARED_REGION_PATH, "/tmp/cudevshr.cache")

_GPUS = 16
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
        ("procs", c_char * 1960 * 1024),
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


def is_open_in(pid: int, host: Host) -> bool:
    """The library keeps the file open in each process that it caps."""
    with contextlib.suppress(OSError):  # The process has ended.
        for descriptor in (host.proc / str(pid) / "fd").iterdir():
            with contextlib.suppress(OSError):  # It has just been closed.
                if str(descriptor.readlink()) in PATHS_IN_CONTAINER:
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
