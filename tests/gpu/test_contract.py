"""What the agent assumes of NVML. Holds for the simulator always, and for a real GPU if present."""

import re

import pytest

from vgpu_agent.gpus import nvml
from vgpu_agent.gpus.nvml import api
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.host import Host
from vgpu_agent.simulator.library import SimulatedNvml


def handles(library):
    return [library.nvmlDeviceGetHandleByIndex(at) for at in range(library.nvmlDeviceGetCount())]


def test_the_simulator_invents_no_function():
    offered = [name for name in vars(SimulatedNvml) if name.startswith("nvml")]
    assert offered
    assert [name for name in offered if not hasattr(api, name)] == []


def test_inventory_and_registration_find_healthy_gpus(library):
    sensor = Sensor(lambda: library, Host())
    survey = sensor.survey()
    assert len(survey.cards) == library.nvmlDeviceGetCount() > 0
    assert (survey.unreadable, survey.unwatched) == ({}, {})
    assert re.fullmatch(r"\d+(\.\d+)+", survey.driver_version)
    for card in survey.cards:
        assert re.fullmatch(r"GPU-[0-9a-f-]{36}", card.uuid)
        assert survey.readings[card.uuid].trouble == ""
        assert card.topology.pcie[card.index] == 0
    assert sensor.wait(0.05) is None
    assert sensor.survey().cards == survey.cards
    sensor.close()


@pytest.mark.root
def test_a_gpus_pcie_root_is_that_of_the_bus_that_nvml_names(stub, tmp_path):
    (devices := tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    (devices / "0000:ff:00.0").symlink_to("../../../devices/pci0000:fe/0000:fe:01.0/0000:ff:00.0")
    sensor = Sensor(lambda: stub, Host(tmp_path))
    assert [card.pcie_root for card in sensor.survey().cards] == ["pci0000:fe"]
    sensor.close()


def test_handles_of_one_gpu_point_to_one_place(library):
    first, again = ([nvml.address_of(each) for each in handles(library)] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(first)


def test_an_index_past_the_last_gpu_is_an_invalid_argument(library):
    with pytest.raises(api.NVMLError_InvalidArgument):
        library.nvmlDeviceGetHandleByIndex(library.nvmlDeviceGetCount())


def test_the_first_version_of_memory_info_folds_in_what_is_reserved(library):
    handle = handles(library)[0]
    if (new := nvml.optional(library.nvmlDeviceGetMemoryInfo, handle, api.nvmlMemory_v2)) is None:
        pytest.skip("this GPU reports no memory size")
    old = library.nvmlDeviceGetMemoryInfo(handle)
    assert old.total == new.total > new.reserved
    assert old.used >= new.reserved


def test_supported_events_register_and_a_quiet_wait_times_out(library):
    handle, events = handles(library)[0], library.nvmlEventSetCreate()
    if not (
        xids := library.nvmlDeviceGetSupportedEventTypes(handle) & api.nvmlEventTypeXidCriticalError
    ):
        pytest.skip("this GPU sends no XID events")
    library.nvmlDeviceRegisterEvents(handle, xids, events)
    with pytest.raises(api.NVMLError_Timeout):
        library.nvmlEventSetWait_v2(events, 50)
    library.nvmlEventSetFree(events)


def test_an_unknown_field_is_refused_alone(library):
    wanted = [api.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 9999]
    _, unknown = library.nvmlDeviceGetFieldValues(handles(library)[0], wanted)
    assert unknown.nvmlReturn == api.NVML_ERROR_INVALID_ARGUMENT


def test_one_unsupported_event_type_refuses_the_whole_registration(library):
    events = library.nvmlEventSetCreate()
    with pytest.raises(api.NVMLError_NotSupported):
        library.nvmlDeviceRegisterEvents(handles(library)[0], 2**40 | 8, events)
    library.nvmlEventSetFree(events)
