"""Drives the pure planner with manifests, through the operator's own parsers."""

import json

import msgspec

from tests.support import builders
from vgpu_api import objects, pods, slices
from vgpu_api.vgpunodes import VGPUNode
from vgpu_operator.core.planner import Planner
from vgpu_operator.core.pods import Booking
from vgpu_operator.core.search import Search
from vgpu_operator.parsing import nodes as parse_nodes
from vgpu_operator.parsing import pods as parse_pods


def as_pod(manifest):
    """Its name serves as its UID."""
    metadata = {"uid": manifest["metadata"]["name"], **manifest["metadata"]}
    return msgspec.convert(manifest | {"metadata": metadata}, pods.Pod)


class Plan:
    def __init__(self):
        self.planner = Planner()
        self.ledger = self.planner.ledger
        self.waits = {}

    def add_node(self, name, *sizes_mib, cards=None, status=None, **node):
        cards = cards or builders.gpus(name, *sizes_mib)
        manifest = builders.node(name, cards, **node)
        self.planner.set_node(name, parse_nodes.node(msgspec.convert(manifest, objects.Node)))
        if cards:
            self.set_vgpunode(builders.vgpunode(name, cards, **(status or {})))
        return [card["uuid"] for card in cards]

    def set_vgpunode(self, manifest):
        source = msgspec.convert(manifest, VGPUNode)
        self.planner.set_inventory(source.key, parse_nodes.inventory(source))

    def add_running(self, manifest, node, containers=None):
        manifest["spec"]["nodeName"] = node
        if containers:
            annotation = {"v": 1, "uid": manifest["metadata"]["name"], "containers": containers}
            manifest["metadata"]["annotations"]["vgpu.io/slices"] = json.dumps(annotation)
        pod = as_pod(manifest)
        self.planner.book(parse_pods.bound(pod, slices.of_pod(pod)))

    def submit(self, *manifests):
        for manifest in manifests:
            pod = parse_pods.waiting(as_pod(manifest))
            if wait := self.planner.submit(pod):
                self.waits[pod.name] = wait

    def run(self):
        """Returns the new bookings, by pod name."""
        placed = {}
        while decision := self.planner.step():
            if isinstance(decision, Booking):
                placed[decision.name] = decision
                self.waits.pop(decision.name, None)
            else:
                assert decision.error is None
                self.waits |= {pod.name: decision.wait for pod in decision.pods}
        return placed

    def place(self, manifest):
        """Returns its booking, or None."""
        self.submit(manifest)
        return self.run().get(manifest["metadata"]["name"])

    def feasible(self, manifest):
        shape = parse_pods.waiting(as_pod(manifest)).shape
        return {fit.node for fit in Search(self.ledger, shape).fits()}
