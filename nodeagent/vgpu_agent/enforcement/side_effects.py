"""Takes out of our copy of HAMi-core's library what it would do to a workload besides capping it.

Only the table of what it imports changes, and none of its code.
"""

import io
import struct

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

# It clears the umask for its shared region, which we make instead. It takes over SIGUSR1 and
# SIGUSR2 to suspend processes, which we never do.
_UNWANTED_CALLS = ("umask", "signal")
_HARMLESS_CALL = "getpid"
# It opens these itself when CUDA is used. As dependencies they keep every program, even a shell,
# from starting where the loader does not find both.
_UNWANTED_DEPENDENCIES = ("libcuda.so.1", "libnvidia-ml.so.1")
_HARMLESS_DEPENDENCY = "libc.so.6"
_VALUE_IN_ENTRY = 8  # An entry of the dynamic section is a tag and a value, of 64 bits each.


def remove_from(library: bytes) -> bytes:
    """For a library whose shared region we seed. Each unwanted name becomes a harmless one."""
    elf, edited = ELFFile(io.BytesIO(library)), bytearray(library)
    symbols, dynamic = map(elf.get_section_by_name, (".dynsym", ".dynamic"))
    if not (isinstance(symbols, SymbolTableSection) and isinstance(dynamic, DynamicSection)):
        return library

    imports = {
        symbol.name: (symbols["sh_offset"] + at * symbols["sh_entsize"], symbol["st_name"])
        for at, symbol in enumerate(symbols.iter_symbols())
        if symbol["st_shndx"] == "SHN_UNDEF"
    }
    _rename(edited, imports, _UNWANTED_CALLS, _HARMLESS_CALL)

    if not any(name.startswith(("cu", "nvml")) for name in imports):
        strings = symbols.stringtable
        dependencies = {
            strings.get_string(tag["d_val"]): (
                dynamic["sh_offset"] + at * dynamic["sh_entsize"] + _VALUE_IN_ENTRY,
                tag["d_val"],
            )
            for at, tag in enumerate(dynamic.iter_tags())
            if tag["d_tag"] == "DT_NEEDED"
        }
        _rename(edited, dependencies, _UNWANTED_DEPENDENCIES, _HARMLESS_DEPENDENCY)
    return bytes(edited)


def _rename(
    library: bytearray, entries: dict[str, tuple[int, int]], unwanted: tuple[str, ...], to: str
) -> None:
    """An entry is where the file refers to a name, and that name's place in the string table."""
    if to in entries:
        for name in entries.keys() & unwanted:
            struct.pack_into("<I", library, entries[name][0], entries[to][1])
