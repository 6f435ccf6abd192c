"""A random cluster with a stand-in network driver, and probes that claim its devices."""

from tests.parity.generator.dice import Dice
from tests.parity.scenario import Scenario
from tests.support import builders, dra
from tests.support.dra import OWN
from vgpu_api.k8s.resource_claims import PCIE_ROOT

PROBES_PER_CLUSTER = 50

_CAPACITY = f"device.capacity['{dra.DRIVER}']"
_ROOTS = "device.attributes['resource.kubernetes.io']"
_SELECTORS = [
    f"{OWN}.rdma",
    f"!{OWN}.rdma || {OWN}.speed >= 200",
    f"{OWN}.speed in [100, 400]",
    f"{OWN}.model.startsWith('cx') && {OWN}.model != 'cx5'",
    f"{OWN}.model.upperAscii().matches('^CX[67]$')",
    f"has({OWN}.vlan) && {OWN}.vlan % 2 == 0",
    f"{OWN}.?vlan.orValue(0) < 2",
    f"'vlan' in {OWN}",
    f"has({_ROOTS}.pcieRoot) && {_ROOTS}.pcieRoot.endsWith('0')",
    "'resource.kubernetes.io' in device.attributes",
    "!has(device.attributes['other.example.com'].anything)",
    f"{OWN}.firmware.isGreaterThan(semver('1.9.0'))",
    f"{OWN}.firmware.compareTo(semver('2.0.0')) < 0",
    f"{OWN}.firmware.major() == 2",
    f"{OWN}.firmware == semver('1.10.0')",
    f"{_CAPACITY}.buffer.compareTo(quantity('1Gi')) >= 0",
    f"{_CAPACITY}.buffer == quantity('1024Mi')",
    f"{_CAPACITY}.buffer.add(quantity('500M')).isLessThan(quantity('1.5G'))",
    f"cel.bind(nic, {OWN}, nic.rdma && nic.speed > 100)",
    f"['cx6', 'e810'].exists(model, model == {OWN}.model)",
]
_MATCHED = PCIE_ROOT, f"{dra.DRIVER}/speed", f"{dra.DRIVER}/vlan", f"{dra.DRIVER}/firmware"


def generate(seed):
    dice, scenario = Dice(seed), Scenario(seed)
    _add(scenario, "deviceclasses", dra.device_class())
    _add(scenario, "deviceclasses", dra.device_class("rdma", f"{OWN}.rdma"))
    for index in range(dice.randint(6, 12)):
        _add_node(dice, scenario, f"node-{index:02}")
    # kube-scheduler frees an unreserved claim whose pod it cannot place, which would change cases.
    allocated = [
        each.name for each in scenario.all("resourceclaims") if "reservedFor" in each.status
    ]
    for index in range(PROBES_PER_CLUSTER):
        features = set()
        names = [_add_claim(dice, scenario, features) for _ in range(dice.pick(1, 1, 1, 2))]
        if allocated and dice.chance(0.12):
            features.add("allocated")
            names.append(dice.choice(allocated))
        dra.naming(scenario.add_probe(f"probe-{index}", features=sorted(features)).body, *names)
    return scenario


def _add(scenario, plural, manifest):
    return scenario.add(
        plural, manifest["metadata"]["name"], manifest["metadata"], spec=manifest["spec"]
    )


def _add_node(dice, scenario, node):
    scenario.add("nodes", node, status=builders.node(node)["status"])
    if dice.chance(0.1):
        return
    nics = [_nic(dice, f"nic-{n}") for n in range(dice.randint(1, 7))]
    parts = [nics[:2], nics[2:]] if dice.chance(0.3) else [nics]
    for at, part in enumerate(parts):
        own = {"name": f"{node}-{at}", "generation": 2, "slices": len(parts)}
        _add(scenario, "resourceslices", dra.resource_slice(node, *part, **own))
    if dice.chance(0.2):
        outdated = dra.resource_slice(node, _nic(dice, "outdated"), name=f"{node}-old")
        _add(scenario, "resourceslices", outdated)
    if dice.chance(0.2):
        disks = dra.resource_slice(node, {"name": "disk"}, name=f"{node}-disks", driver="disk.test")
        _add(scenario, "resourceslices", disks)
    for taken in dice.some(nics, 0, 2):
        _add_allocated(dice, scenario, node, taken["name"])


def _nic(dice, name):
    nic = dra.nic(
        name,
        dice.pick("pci0", "pci0", "pci1", None),
        rdma=dice.chance(0.7),
        speed=dice.pick(100, 200, 400),
        model=dice.pick("cx5", "cx6", "cx7", "e810"),
        **dice.maybe(0.6, vlan=dice.randrange(4)),
    )
    firmware = dice.pick("1.9.0", "1.10.0", "2.0.0-rc.1", "2.0.0")
    nic["attributes"][dice.pick("firmware", f"{dra.DRIVER}/firmware")] = {"version": firmware}
    return nic | {"capacity": {"buffer": {"value": dice.pick("512Mi", "1G", "1Gi", "2Gi")}}}


def _add_allocated(dice, scenario, node, device):
    name = scenario.fresh_name("taken")
    claim = _add(scenario, "resourceclaims", dra.claim(name, dra.devices(dra.nics())))
    claim.status = {"allocation": dra.allocation(node, device)}
    if dice.chance(0.7):
        pod = scenario.add_pod(name, nodeName=node)
        dra.naming(pod.body, name)
        claim.status["reservedFor"] = [dra.consumer(name, pod.uid)]


def _add_claim(dice, scenario, features):
    requests = [_request(dice, f"r{n}", features) for n in range(dice.pick(1, 1, 2, 3))]
    spec = dra.devices(*requests)
    # kube-scheduler gives up on every node where `All` breaks a constraint on one.
    counted = [each["name"] for each in requests if "count" in each["exactly"]]
    for attribute in dice.some(_MATCHED, 1, 2) if counted and dice.chance(0.4) else ():
        features.add("constraint")
        is_for_all = len(counted) == len(requests) and dice.chance(0.5)
        named = [] if is_for_all else dice.some(counted, 1, 3)
        spec["devices"].setdefault("constraints", []).append(
            {"matchAttribute": attribute, "requests": named}
        )
    claim = _add(scenario, "resourceclaims", dra.claim(scenario.fresh_name("claim"), spec))
    return claim.name


def _request(dice, name, features):
    selectors = dice.some(_SELECTORS, 0, dice.pick(1, 1, 2))
    amount = {"allocationMode": "All"} if dice.chance(0.12) else {"count": dice.pick(1, 1, 1, 2)}
    features.update(["selector"] * bool(selectors), ["all"] * ("count" not in amount))
    return dra.nics(
        name, *selectors, of=dice.choices(["nic", "rdma", "missing"], [70, 29, 1])[0], **amount
    )
