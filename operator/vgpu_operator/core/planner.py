"""Takes in what happens in the cluster, and decides, one pod at a time, who goes where."""

from collections.abc import Sequence
from typing import NamedTuple

from vgpu_api import slices
from vgpu_operator.core import explanation, vacancy
from vgpu_operator.core.backlog import Backlog, Line
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.nodes import Inventory, Node
from vgpu_operator.core.pods import Booking, Labels, Pod
from vgpu_operator.core.refusals import Change, Code, Wait
from vgpu_operator.core.search import Fit, Search
from vgpu_operator.core.wakeups import Room, Wakeups


class Refused(NamedTuple):
    """Names only the pods to which this is news."""

    pods: Sequence[Pod] = ()
    wait: Wait = Wait(Code.NO_CAPACITY, "")
    error: Exception | None = None


class Planner:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.vacant = Ledger()
        self.backlog = Backlog()
        self._wakeups = Wakeups(self.ledger, self.backlog)

    def set_node(self, name: str, node: Node | None) -> None:
        if self.ledger.set_node(name, node):
            self.vacant.set_node(name, node and vacancy.of_node(node))
            self._wakeups.node_changed(name)

    def set_inventory(self, name: str, inventory: Inventory | None) -> None:
        if self.ledger.set_inventory(name, inventory):
            self.vacant.set_inventory(name, inventory and vacancy.of_inventory(inventory))
            self._wakeups.node_changed(name)

    def set_namespace(self, name: str, labels: Labels | None) -> None:
        if labels is None:
            self.ledger.namespaces.pop(name, None)
        elif labels != self.ledger.namespaces.get(name):
            self.ledger.namespaces[name] = labels
            self._wakeups.changed(Change.PODS)

    def storage_changed(self) -> None:
        self.ledger.storage.changed()
        self._wakeups.changed(Change.STORAGE)

    def submit(self, pod: Pod) -> Wait | None:
        """Returns the wait that a new pod shares with others of its shape, if there is one."""
        if pod.uid in self.ledger.bookings or self.backlog.pods.get(pod.uid) == pod:
            return None
        return self.backlog.add(pod).wait

    def withdraw(self, uid: str) -> None:
        self.backlog.remove(uid)

    def book(self, booking: Booking) -> None:
        """Records a pod that is on a node, or on its way there."""
        if booking != self.ledger.bookings.get(booking.uid):
            self.withdraw(booking.uid)
            self.release(booking.uid)
            self.ledger.book(booking)
            self._wakeups.pod_came(booking.footprint)

    def release(self, uid: str) -> None:
        if booking := self.ledger.release(uid):
            self._wakeups.pod_left(booking.footprint, booking.node)

    def step(self) -> Booking | Refused | None:
        """Decides for the pod whose turn it is, and books it if it fits.

        None means that nothing is left to decide.
        """
        self._wakeups.wake()
        # Putting a refusal into words costs several searches, so it waits until nobody else does.
        urgent = self.backlog.first()
        if (line := urgent or self._wakeups.next_unexplained()) is None:
            return None
        hopeful = line.hopeful_nodes
        if urgent and hopeful is not None and not Room(self.ledger, hopeful).may_fit(line.shape):
            self.backlog.park(line)  # Someone before it took the room.
            return Refused()
        try:
            search = Search(self.ledger, line.shape)
            fit = search.best()
            wait = None if fit or urgent else explanation.explain(search, self.vacant)
        except Exception as error:  # One odd pod must not stop the others.
            message = f"The planner failed on this pod: {error!r}. Please report it."
            return self._refuse(line, Wait(Code.INVALID, message))._replace(error=error)
        return self._place(line, fit) if fit else self._refuse(line, wait)

    def _place(self, line: Line, fit: Fit) -> Booking:
        pod = line.pods[0]
        booking = Booking(
            uid=pod.uid,
            name=pod.name,
            node=fit.node,
            footprint=pod.shape.footprint,
            slices=fit.slices,
            loads=slices.peak_loads(fit.slices, pod.shape.phases),
            volume_choices=fit.volume_choices,
        )
        line.wait = None
        self.backlog.wake(line)
        self.book(booking)
        if (host := self.ledger.host(fit.node)).measured:
            self.ledger.set_measured(fit.node, host.expecting(booking).measured)
        return booking

    def _refuse(self, line: Line, wait: Wait | None) -> Refused:
        self.backlog.park(line)
        self._wakeups.refused(line, wait)
        if wait is None:
            return Refused()
        # New numbers alone go only to the first in line, or each bind would rewrite every pod.
        told = line.pods[:1] if wait.is_like(line.wait) else list(line.pods)
        line.wait = wait
        return Refused(told, wait)
