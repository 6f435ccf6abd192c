"""Finding the driver, and labelling our files, on hosts of several kinds."""

import os
import platform

import pytest

from vgpu_agent import selinux
from vgpu_agent.gpus import nvml
from vgpu_agent.host import Host

OURS = f"usr/lib/{platform.machine()}-linux-gnu"


def install(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / "libnvidia-ml.so.1").write_text("no library of this machine " * 10)
    return Host(root)


@pytest.mark.parametrize(
    ("folders", "found"),
    [
        pytest.param(["usr/lib/i386-linux-gnu", OURS], OURS, id="Ubuntu with 32-bit libraries"),
        pytest.param(["usr/lib", "usr/lib64"], "usr/lib64", id="Red Hat with 32-bit libraries"),
        pytest.param(["usr/lib"], "usr/lib", id="Arch"),
        pytest.param(["usr/lib/nvidia/tesla"], "usr/lib/nvidia/tesla", id="Bottlerocket"),
        pytest.param(["usr/local/glibc/usr/lib"], "usr/local/glibc/usr/lib", id="Talos"),
    ],
)
def test_the_library_of_this_architecture_is_found(tmp_path, folders, found):
    assert install(tmp_path, *folders).driver().library.parent == tmp_path / found


def test_a_link_to_an_absolute_path_is_followed_on_the_host(tmp_path):
    host = install(tmp_path, "opt/driver")
    (tmp_path / "usr/lib").mkdir(parents=True)
    (tmp_path / "usr/lib/libnvidia-ml.so.1").symlink_to("/opt/driver/libnvidia-ml.so.1")
    assert host.driver().library == tmp_path / "opt/driver/libnvidia-ml.so.1"


def test_each_library_is_tried_until_one_loads_and_the_loaders_error_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(nvml.api, "nvmlLib", None)
    libraries = [each.library for each in install(tmp_path, "usr/lib64", "usr/lib").drivers()]
    with pytest.raises(nvml.NvmlError) as failure:
        nvml.real(*libraries)
    assert "usr/lib64/libnvidia-ml.so.1: invalid ELF header" in str(failure.value.__cause__)
    assert nvml.real(*libraries, "libm.so.6").nvmlLib.cos


@pytest.mark.parametrize("enabled", [True, False])
def test_under_selinux_our_files_are_labelled_and_a_tenants_are_not(tmp_path, monkeypatch, enabled):
    labels = {}
    monkeypatch.setattr(os, "setxattr", lambda path, _, to, **how: labels.update({path: to}))
    if enabled:
        (tmp_path / "sys/fs/selinux/enforce").mkdir(parents=True)
    (tenants := tmp_path / "state/containers/uid/main/usage").mkdir(parents=True)
    selinux.label(tmp_path / "state", Host(tmp_path))
    ours = tenants.parents[:4] if enabled else ()
    assert labels == dict.fromkeys(ours, b"system_u:object_r:container_file_t:s0")


@pytest.mark.parametrize(
    ("link", "root"),
    [
        ("devices/pci0000:15/0000:15:01.0/0000:16:00.0/0000:ff:00.0", "pci0000:15"),
        ("devices/LNXSYSTM:00/VMBUS:01/47505500/pci0001:00/0000:ff:00.0", "pci0001:00"),
        (None, ""),
    ],
)
def test_a_gpus_pcie_root_is_read_from_its_link_in_sysfs(tmp_path, link, root):
    (devices := tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    if link:
        (devices / "0000:ff:00.0").symlink_to(f"../../../{link}")
    assert Host(tmp_path).pcie_root("00000000:FF:00.0") == root
