"""Finds the GPUs, and how they are connected."""

import dataclasses

import msgspec

from vgpu_agent.gpus import instances, nvml
from vgpu_agent.gpus.cards import Card
from vgpu_agent.gpus.nvml import Handle, Library, NvmlError, api
from vgpu_agent.host import Host
from vgpu_api.k8s.quantity import MIB
from vgpu_api.vgpunodes import Topology


@dataclasses.dataclass
class Inventory:
    """The GPUs and instances that NVML lists. `unreadable` has the errors, by the GPU's index."""

    cards: list[Card] = dataclasses.field(default_factory=list)
    unreadable: dict[int, str] = dataclasses.field(default_factory=dict)
    handles: dict[str, Handle] = dataclasses.field(default_factory=dict, compare=False)


def read(library: Library) -> Inventory:
    """Leaves out the topology. One GPU that fails to answer does not hide the others."""
    found = Inventory()
    for index in range(library.nvmlDeviceGetCount()):
        try:
            handle = library.nvmlDeviceGetHandleByIndex(index)
            card = _card(library, handle, index)
            parts, problem = instances.read(library, handle, card) if card.mig else ([], "")
        except NvmlError as error:
            found.unreadable[index] = nvml.name_of(error)
        else:
            for each, own in (card, handle), *parts:
                found.cards.append(each)
                found.handles[each.uuid] = own
            if problem:
                found.unreadable[index] = problem
    return found


def memory_of(library: Library, handle: Handle) -> tuple[int, int] | None:
    """Usable and used MiB."""
    if memory := nvml.optional(library.nvmlDeviceGetMemoryInfo, handle, api.nvmlMemory_v2):
        return (memory.total - memory.reserved) // MIB, memory.used // MIB
    if memory := nvml.optional(library.nvmlDeviceGetMemoryInfo, handle):
        return memory.total // MIB, memory.used // MIB
    return None


def _card(library: Library, handle: Handle, index: int) -> Card:
    memory = memory_of(library, handle)
    mig_mode = nvml.optional(library.nvmlDeviceGetMigMode, handle)
    return Card(
        uuid=library.nvmlDeviceGetUUID(handle),
        index=index,
        model=library.nvmlDeviceGetName(handle),
        memory_mib=(memory and memory[0]) or None,
        minor=nvml.optional(library.nvmlDeviceGetMinorNumber, handle),
        mig=bool(mig_mode and mig_mode[0] == api.NVML_DEVICE_MIG_ENABLE),
    )


def with_topology(library: Library, found: Inventory, host: Host | None) -> list[Card]:
    """`host` is None for simulated GPUs, which this machine's sysfs knows nothing of."""
    handles = {card.index: found.handles[card.uuid] for card in found.cards if not card.instance}
    buses = {index: _bus_of(library, handle) for index, handle in handles.items()}
    indexes = range(max(handles, default=-1) + 1)

    def topology(index: int) -> Topology:
        peers, nvswitch = _nvlink_peers(library, handles[index])
        bus = buses[index]
        return Topology(
            numa_node=host.numa_node(bus) if host else library.numa_node(handles[index]),
            nvswitch=nvswitch,
            nvlinks=tuple(peers.count(buses.get(other, "")) for other in indexes) if peers else (),
            pcie=tuple(_distance(library, handles[index], handles.get(other)) for other in indexes),
        )

    links = {index: topology(index) for index in handles}

    def placed(card: Card) -> Card:
        at = card.index
        root = host.pcie_root(buses[at]) if host else library.pcie_root(handles[at])
        # An instance can use none of its GPU's links.
        own = Topology(numa_node=links[at].numa_node) if card.instance else links[at]
        return msgspec.structs.replace(card, topology=own, pcie_root=root)

    return [placed(card) for card in found.cards]


def _bus_of(library: Library, handle: Handle) -> str:
    pci = nvml.attempt(library.nvmlDeviceGetPciInfo, handle)
    return str(pci.busId) if pci else ""


def _nvlink_peers(library: Library, handle: Handle) -> tuple[list[str], bool]:
    """The bus at the far end of each direct link, and whether any link leads to a switch."""
    peers, nvswitch = [], False
    for link in range(api.NVML_NVLINK_MAX_LINKS):
        if not nvml.attempt(library.nvmlDeviceGetNvLinkState, handle, link):
            continue
        far_end = nvml.attempt(library.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if far_end == api.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            nvswitch = True
        elif pci := nvml.attempt(library.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            peers.append(str(pci.busId))
    return peers, nvswitch


def _distance(library: Library, one: Handle, other: Handle | None) -> int:
    if one is other:
        return 0
    ancestor = library.nvmlDeviceGetTopologyCommonAncestor
    level = None if other is None else nvml.attempt(ancestor, one, other)
    return int(api.NVML_TOPOLOGY_SYSTEM if level is None else level)
