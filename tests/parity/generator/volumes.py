"""Storage classes, CSI drivers and volumes: the storage that claims draw on."""

from tests.parity.generator import nodes
from tests.parity.generator.nodes import BETA_ZONE, HOSTNAME, LABELS, REGION, ZONE

DISKS = "disks.example.com"
POOLS = "pools.example.com"
WAITING_CLASSES = {
    "zonal": DISKS,
    "pooled": POOLS,
    "local": "kubernetes.io/no-provisioner",
    "built-in": "kubernetes.io/aws-ebs",
}
ACCESS_MODES = ("ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany")
_LIMITED_DRIVERS = (DISKS, POOLS, "ebs.csi.aws.com")


def add_storage(dice, scenario):
    scenario.add("storageclasses", "immediate", provisioner=DISKS)
    for name, provisioner in WAITING_CLASSES.items():
        restricted = name == "zonal" or dice.chance(0.3)
        scenario.add(
            "storageclasses",
            name,
            provisioner=provisioner,
            volumeBindingMode="WaitForFirstConsumer",
            allowedTopologies=_allowed_topologies(dice) * restricted,
        )
    scenario.add("csidrivers", POOLS, spec={"storageCapacity": True})
    if dice.chance(0.5):
        scenario.add("csidrivers", DISKS, spec={"storageCapacity": False})
    for _ in range(7):
        _add_capacity(dice, scenario)
    for node in scenario.names("nodes"):
        if dice.chance(0.9):
            _add_csi_node(dice, scenario, node)
    # kube-scheduler takes any one of several equally small volumes, so no two have the same size.
    for size in dice.sample(range(1, 21), 18):
        _add_free_volume(dice, scenario, size)


def add_volume(dice, scenario, size_gib=10, **spec):
    name = scenario.fresh_name("volume")
    source = dice.choices(
        [
            {"csi": {"driver": DISKS, "volumeHandle": name}},
            {"csi": {"driver": DISKS, "volumeHandle": "known-by-several-names"}},
            {"csi": {"driver": POOLS, "volumeHandle": name}},
            {"awsElasticBlockStore": {"volumeID": f"vol-{name[-4:]}"}},
            {"hostPath": {"path": "/data"}},
        ],
        weights=[6, 1, 1, 2, 1],
    )[0]
    common = {"capacity": {"storage": f"{size_gib}Gi"}, "accessModes": ["ReadWriteOnce"]}
    return scenario.add("persistentvolumes", name, spec=common | source | spec)


def add_attachment(scenario, volume, node):
    attacher = volume.body["spec"].get("csi", {}).get("driver", "ebs.csi.aws.com")
    source = {"persistentVolumeName": volume.name}
    spec = {"attacher": attacher, "nodeName": node, "source": source}
    scenario.add("volumeattachments", scenario.fresh_name("attachment"), spec=spec)


def confine(dice, scenario, volume):
    def term():
        if dice.chance(0.5):
            return {"matchExpressions": dice.several(lambda: nodes.label_requirement(dice))}
        hosts = dice.some(scenario.names("nodes"), 1, 4)
        return {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": hosts}]}

    volume.body["spec"]["nodeAffinity"] = {"required": {"nodeSelectorTerms": dice.several(term)}}


def label_with_zones(dice, volume):
    known = {ZONE: LABELS[ZONE], BETA_ZONE: LABELS[ZONE], REGION: LABELS[REGION]}
    labels = {key: "__".join(dice.some(known[key])) for key in dice.some(known)}
    volume.body["metadata"]["labels"] = labels


def _add_free_volume(dice, scenario, size_gib):
    volume = add_volume(
        dice,
        scenario,
        size_gib,
        storageClassName=dice.pick("local", "local", "local", "local", "zonal", "pooled"),
        accessModes=dice.some(ACCESS_MODES, 2, 3),
        **dice.maybe(0.1, volumeMode="Block", volumeAttributesClassName="gold"),
    )
    if "csi" not in volume.body["spec"]:
        volume.body["spec"].pop("volumeAttributesClassName", None)
    confine(dice, scenario, volume)
    volume.body["metadata"]["labels"] = {"speed": dice.pick("fast", "slow")}
    volume.status = {"phase": "Available" if dice.chance(0.9) else "Released"}
    volume.deleting = dice.chance(0.08)


def _allowed_topologies(dice):
    keys = dice.some((ZONE, "rack", "disk"))  # Different, as the API refuses a repeated term.
    terms = [[key, REGION] if dice.chance(0.3) else [key] for key in keys]
    return [
        {"matchLabelExpressions": [{"key": k, "values": dice.some(LABELS[k])} for k in term]}
        for term in terms
    ]


def _add_capacity(dice, scenario):
    key = dice.pick(ZONE, "rack")
    topology = {"matchLabels": {key: dice.choice(LABELS[key])}} if dice.chance(0.95) else {}
    scenario.add(
        "csistoragecapacities",
        scenario.fresh_name("capacity"),
        {"namespace": dice.pick("default", "north")},
        storageClassName=dice.pick("pooled", "pooled", "pooled", "zonal"),
        **dice.maybe(0.85, nodeTopology=topology, capacity=f"{dice.randint(0, 14)}Gi"),
        **dice.maybe(0.4, maximumVolumeSize=f"{dice.randint(0, 10)}Gi"),
    )


def _add_csi_node(dice, scenario, node):
    drivers = [
        {"name": name, "nodeID": node}
        | dice.maybe(0.85, allocatable={"count": dice.pick(0, 1, 1, 2, 2, 3, 4, 8)})
        for name in _LIMITED_DRIVERS
        if dice.chance(0.9)
    ]
    scenario.add("csinodes", node, spec={"drivers": drivers})
