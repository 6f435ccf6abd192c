"""Where the two schedulers differ. The random cases steer clear of these."""

from tests.parity.generator.nodes import HOSTNAME, REQUIRED
from tests.parity.scenario import Scenario
from vgpu_api.k8s.storage import BIND_COMPLETED

BOTH = {"left", "right"}
MOUNT = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]


def two_nodes():
    scenario = Scenario()
    for name in sorted(BOTH):
        scenario.add("nodes", name, {"labels": {HOSTNAME: name}}, status={"capacity": {"pods": 9}})
    return scenario


def add_bound_claim(scenario, mode="ReadWriteOnce", **volume):
    size = {"storage": "1Gi"}
    source = {"csi": {"driver": "ebs.csi.aws.com", "volumeHandle": "data"}}
    volume |= {"accessModes": [mode], "capacity": size, **source}
    scenario.add("persistentvolumes", "data", spec=volume)
    metadata = {"namespace": "default", "annotations": {BIND_COMPLETED: "yes"}}
    claim = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": "data"}
    scenario.add("persistentvolumeclaims", "data", metadata, spec=claim)


async def test_only_we_leave_out_the_namespaces_that_a_selector_excludes(compare):
    """A regression in kube-scheduler: https://github.com/kubernetes/kubernetes/issues/141526."""
    scenario = two_nodes()
    scenario.add_pod("neighbour", "north", nodeName="left")
    not_north = {"matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["red"]}]}
    term = {"topologyKey": HOSTNAME, "labelSelector": {}, "namespaceSelector": not_north}
    scenario.add_probe("probe", affinity={"podAntiAffinity": {REQUIRED: [term]}})
    [case] = await compare(scenario)
    assert case.ours == BOTH
    assert case.theirs in ({"right"}, BOTH)  # A patch release may mend it.


async def test_only_we_keep_to_the_node_name_in_a_volumes_affinity(compare):
    scenario = two_nodes()
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["left"]}]}
    add_bound_claim(scenario, nodeAffinity={"required": {"nodeSelectorTerms": [term]}})
    scenario.add_probe("probe", volumes=MOUNT)
    [case] = await compare(scenario)
    assert (case.ours, case.theirs) == ({"left"}, BOTH)


async def test_only_we_let_a_pod_on_a_deleted_node_keep_its_exclusive_claim(compare):
    scenario = two_nodes()
    add_bound_claim(scenario, "ReadWriteOncePod")
    scenario.add_pod("holder", nodeName="deleted-node", volumes=MOUNT)
    scenario.add_probe("probe", volumes=MOUNT)
    [case] = await compare(scenario)
    assert (case.ours, case.theirs) == (set(), BOTH)


async def test_only_kube_scheduler_counts_another_pods_inline_disk_as_attached(compare):
    scenario = two_nodes()
    driver = {"name": "ebs.csi.aws.com", "nodeID": "left", "allocatable": {"count": 1}}
    scenario.add("csinodes", "left", spec={"drivers": [driver]})
    inline = {"name": "disk", "awsElasticBlockStore": {"volumeID": "vol-1"}}
    scenario.add_pod("neighbour", nodeName="left", volumes=[inline])
    add_bound_claim(scenario)
    scenario.add_probe("probe", volumes=MOUNT)
    [case] = await compare(scenario)
    assert (case.ours, case.theirs) == (BOTH, {"right"})
