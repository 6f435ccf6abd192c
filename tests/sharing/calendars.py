"""A leader on virtual time, with VGPUReservations whose status it writes."""

import itertools
from types import SimpleNamespace

import msgspec

from tests.support.planning import Plan
from vgpu_api.k8s import selectors, timestamp
from vgpu_api.vgpureservations import VGPUReservation
from vgpu_operator.core.model.policies import Pdb
from vgpu_operator.parsing import reservations
from vgpu_operator.status import reservation_status

EPOCH = 1_800_000_000


class Calendar:
    """Times are seconds since it was made."""

    def __init__(self, **options):
        self.plan = Plan(**options)
        self.plan.set_server_time(EPOCH)
        self.bodies, self.budgets, self.events = {}, {}, []
        self.writes_status = True
        self._serials = itertools.count()

    @property
    def now(self):
        return self.plan.server_time - EPOCH

    def reserve(self, name, **spec):
        """Makes a reservation, or edits it."""
        serial = next(self._serials)
        metadata = {"name": name, "uid": f"u{serial}", "creationTimestamp": timestamp.text(serial)}
        body = self.bodies.setdefault(name, {"metadata": metadata | {"generation": 0}, "spec": {}})
        times = {k: v for k, v in spec.items() if k in ("start", "end") and isinstance(v, int)}
        body["spec"] |= spec | {key: timestamp.text(EPOCH + at) for key, at in times.items()}
        body["metadata"]["generation"] += 1
        self._pass_on()

    def cancel(self, name):
        del self.bodies[name]
        self._pass_on()

    def set_budget(self, allowed, **labels):
        """None removes it."""
        key = "-".join(labels.values())
        self.budgets[key] = Pdb(key, "default", selectors.equal_to(labels), allowed)
        self.budgets = {k: each for k, each in self.budgets.items() if each.allowed is not None}
        self.plan.planner.set_pdbs(dict(self.budgets))

    def fail_over(self):
        def prepare(planner):
            planner.set_pdbs(dict(self.budgets))
            planner.set_reservations(map(reservations.reservation, self._sources().values()))

        self.plan = self.plan.successor(prepare=prepare)

    def run(self):
        """Plans and reports until nothing changes. Returns the allocations sent to bind."""
        placed = self.plan.run()
        while self.writes_status and self.report():
            placed |= self.plan.run()
        return placed

    def place(self, *manifests):
        self.plan.submit(*manifests)
        return self.run()

    def reap(self):
        for name in self.plan.terminating:
            self.plan.remove(name)
        return self.run()

    def wait_until(self, time, each_step=lambda: None):
        """The planner is woken only when it asks to be, as the operator's is."""
        placed = self.run()
        while (left := time - self.now) > 0:
            self.plan.now += max(0.25, min(left, self.plan.planner.due - self.plan.now))
            placed |= self.run()
            each_step()
        return placed

    def status(self, name):
        return self.bodies[name].get("status", {})

    def state(self, name):
        return self.status(name)["state"], self.status(name)["reason"] or self.status(name)["gpus"]

    def gpus(self, name):
        return {node["name"]: set(node["gpus"]) for node in self.status(name).get("nodes", ())}

    def report(self):
        patches = {}
        outbox = SimpleNamespace(
            patch_status=patches.__setitem__, post=self.events.append, warn=self.events.append
        )
        reservation_status.report(self.plan.view, self._sources(), outbox)
        for path, status in patches.items():
            self.bodies[path.split("/")[-2]]["status"] = status
        self._pass_on()
        return bool(patches)

    def _sources(self):
        return {name: msgspec.convert(body, VGPUReservation) for name, body in self.bodies.items()}

    def _pass_on(self):
        self.plan.planner.set_reservations(map(reservations.reservation, self._sources().values()))
