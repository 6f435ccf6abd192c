"""A random cluster and its probes. The same seed always gives the same scenario."""

from tests.parity.generator import claims, containers, neighbours, nodes, volumes
from tests.parity.generator.dice import Dice
from tests.parity.scenario import Scenario

PROBES_PER_CLUSTER = 50

# What a probe can be given, and how often. Those with more ways to go wrong come up more.
_WEIGHTS = {
    nodes.node_selector: 3,
    nodes.node_affinity: 5,
    nodes.preferred_nodes: 1,
    nodes.tolerations: 2,
    containers.resources: 10,
    containers.pod_level_resources: 3,
    containers.host_ports: 5,
    neighbours.pod_affinity: 5,
    neighbours.self_affinity: 2,
    neighbours.pod_anti_affinity: 4,
    neighbours.preferred_neighbours: 1,
    neighbours.topology_spread: 8,
    neighbours.spread_over_chosen_nodes: 5,
    neighbours.spread_over_few_domains: 2,
    claims.bound_claims: 4,
    claims.shared_claims: 3,
    claims.provisioned_claims: 4,
    claims.claims_on_free_volumes: 5,
    claims.claim_with_reserved_volume: 2,
    claims.ephemeral_volume: 3,
    claims.unusable_claim: 3,
}
FEATURES = [each.__name__ for each in _WEIGHTS if each is not claims.unusable_claim]

_CHANCES_FOR_RUNNING_PODS = {
    containers.pod_level_resources: 0.08,
    containers.host_ports: 0.4,
    neighbours.pod_affinity: 0.05,
    neighbours.pod_anti_affinity: 0.07,
    neighbours.preferred_neighbours: 0.1,
    claims.running_claims: 0.35,
    claims.ephemeral_volume: 0.05,
}


def generate(seed):
    dice, scenario = Dice(seed), Scenario(seed)
    node_count = dice.randint(6, 14)
    for index in range(node_count):
        nodes.add_node(dice, scenario, f"node-{index:02}", containers.allocatable(dice))
    containers.add_runtime_classes(dice, scenario)
    volumes.add_storage(dice, scenario)
    for index in range(dice.randint(2 * node_count, 3 * node_count)):
        _add_running_pod(dice, scenario, f"running-{index}")
    for index in range(PROBES_PER_CLUSTER):
        _add_probe(dice, scenario, f"probe-{index}")
    return scenario


def _add_running_pod(dice, scenario, name):
    node = dice.choice(scenario.names("nodes"))
    pod = scenario.add_pod(name, neighbours.namespace(dice), neighbours.labels(dice), nodeName=node)
    if dice.chance(0.8):
        containers.resources(dice, scenario, pod, most=3)
    for feature, chance in _CHANCES_FOR_RUNNING_PODS.items():
        if dice.chance(chance):
            feature(dice, scenario, pod)
    if dice.chance(0.1):
        pod.status = {"phase": dice.pick("Succeeded", "Failed")}
    elif dice.chance(0.35):
        containers.resize(dice, pod)
    pod.deleting = dice.chance(0.15)
    if dice.chance(0.04) and not pod.body["spec"].get("volumes"):
        pod.body["spec"]["nodeName"] = "deleted-node"


def _add_probe(dice, scenario, name):
    drawn = dice.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=dice.pick(1, 1, 1, 1, 2, 2, 3))
    if dice.chance(0.35):
        drawn.append(nodes.tolerations)  # Which leave more nodes for the other features to judge.
    features = [feature for feature in _WEIGHTS if feature in drawn]
    names = [feature.__name__ for feature in features]
    pod = scenario.add_probe(name, neighbours.namespace(dice), neighbours.labels(dice), names)
    for feature in features:
        feature(dice, scenario, pod)
