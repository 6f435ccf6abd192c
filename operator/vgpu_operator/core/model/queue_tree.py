"""The tree of queues. Amounts are thousandths of a GPU."""

from collections.abc import Iterable, Mapping

import msgspec

DEFAULT = "default"
ROOT = ""
NO_POOL = ""  # The GPUs in no pool are shared out as one more.
MAX_DEPTH = 16


class Share(msgspec.Struct, frozen=True):
    """What a queue has of one pool."""

    guaranteed: int = 0
    limit: int | None = None


_NO_SHARE = Share()


class Queue(msgspec.Struct, frozen=True, kw_only=True):
    """What a VGPUQueue says."""

    name: str
    parent: str = ROOT
    guaranteed: int = 0  # Of the GPUs in no pool.
    limit: int | None = None  # Over all GPUs.
    pools: Mapping[str, Share] = {}
    weight: float = 1
    min_runtime_s: int | None = None  # None where it has its parent's.
    idle_after_s: int | None = None  # The same. Zero is for never.
    namespaces: frozenset[str] = frozenset()
    created: str = ""
    problem: str = ""  # Why it could not be read.

    def guaranteed_in(self, pool: str) -> int:
        return self.pools.get(pool, _NO_SHARE).guaranteed if pool else self.guaranteed

    def limit_in(self, pool: str) -> int | None:
        return self.pools.get(pool, _NO_SHARE).limit

    @property
    def guaranteed_in_all(self) -> int:
        return self.guaranteed + sum(share.guaranteed for share in self.pools.values())

    @property
    def limits(self) -> list[tuple[str | None, int]]:
        """Each with its pool, or with None for the one over all GPUs."""
        limits = (None, self.limit), *((pool, share.limit) for pool, share in self.pools.items())
        return [(pool, limit) for pool, limit in limits if limit is not None]


class QueueTree:
    """Holds the valid queues. An invalid one is left out, with everything beneath it."""

    def __init__(
        self, queues: Iterable[Queue] = (), former_paths: Iterable[tuple[Queue, ...]] = ()
    ) -> None:
        """`former_paths` are those that the queues with running pods had in the last tree."""
        self.declared = {DEFAULT: Queue(name=DEFAULT)} | {queue.name: queue for queue in queues}
        named = {pool for queue in self.declared.values() for pool in queue.pools}
        self.pools = tuple(sorted({NO_POOL, *named}))
        """An invalid queue's pools count too, so that a slip in it moves nobody's usage."""
        self.has_pools = len(self.pools) > 1
        self.has_limits = any(queue.limits for queue in self.declared.values())
        self.children: dict[str, list[str]] = {}
        self.problems: dict[str, str] = {}
        self.has_min_runtime = any(queue.min_runtime_s for queue in self.declared.values())
        self.has_idle_after = any(queue.idle_after_s for queue in self.declared.values())
        self._paths: dict[str, tuple[Queue, ...]] = {}
        below: dict[str, list[Queue]] = {}
        for queue in sorted(self.declared.values(), key=lambda each: (each.created, each.name)):
            below.setdefault(queue.parent, []).append(queue)
        self._adopt((), below)
        for name in self.declared.keys() - self._paths.keys() - self.problems.keys():
            self.problems[name] = self._why_detached(name)
        for queue, *ancestors in former_paths:
            if not self.is_valid(queue.name):
                # Its pods go on counting against the nearest ancestor that is left.
                above = next((self._paths[q.name] for q in ancestors if self.is_valid(q.name)), ())
                parent = above[0].name if above else ROOT
                self._paths[queue.name] = (Queue(name=queue.name, parent=parent), *above)

    def is_valid(self, name: str) -> bool:
        return name in self.declared and name not in self.problems

    def pool_for(self, name: str) -> str:
        """A pool that no queue names counts as no pool."""
        return name if name in self.pools else NO_POOL

    def where(self, pool: str | None) -> str:
        """The words that follow "GPUs" in a message."""
        if pool is None or not self.has_pools:
            return ""
        return f" in pool {pool}" if pool else " in no pool"

    def path(self, name: str) -> tuple[Queue, ...]:
        """Runs from the queue itself up to the top. A queue that is not known stands alone."""
        return self._paths.get(name) or (Queue(name=name),)

    def top_of(self, name: str) -> str:
        return self.path(name)[-1].name

    def min_runtime_s(self, name: str) -> int:
        return next((q.min_runtime_s for q in self.path(name) if q.min_runtime_s is not None), 0)

    def idle_after_s(self, name: str) -> int:
        """A queue that is missing or invalid may have had zero, so it inherits nothing."""
        path = self.path(name) if self.is_valid(name) else ()
        return next((q.idle_after_s for q in path if q.idle_after_s is not None), 0)

    def is_under(self, leaf: str, queue: str) -> bool:
        return any(each.name == queue for each in self.path(leaf))

    def path_of_pods(self, name: str) -> tuple[Queue, ...]:
        """Pods left in a queue that has gained children count as a child without a guarantee."""
        if name not in self.children:
            return self.path(name)
        return (Queue(name=f"{name} (outside its children)", parent=name), *self.path(name))

    def _adopt(self, path: tuple[Queue, ...], below: dict[str, list[Queue]]) -> None:
        """The older children come first, so that a new one cannot invalidate them."""
        parent = path[0].name if path else ROOT
        unpromised = {pool: path[0].guaranteed_in(pool) for pool in self.pools} if path else {}
        for queue in below.get(parent, ()):
            if problem := self._problem_with(queue, len(path), unpromised):
                self.problems[queue.name] = problem
                continue
            unpromised = {
                pool: left - queue.guaranteed_in(pool) for pool, left in unpromised.items()
            }
            self.children.setdefault(parent, []).append(queue.name)
            self._paths[queue.name] = (queue, *path)
            self._adopt(self._paths[queue.name], below)

    def _why_detached(self, name: str) -> str:
        ancestor = parent = self.declared[name].parent
        if parent not in self.declared:
            return f"its parent {parent} does not exist; create it or change spec.parent"
        for _ in range(MAX_DEPTH):
            if ancestor == name:
                return "it is its own ancestor; change spec.parent"
            ancestor = self.declared[ancestor].parent if ancestor in self.declared else ROOT
        return f"its parent {parent} is invalid"

    def _problem_with(self, queue: Queue, depth: int, unpromised: Mapping[str, int]) -> str:
        if queue.problem:
            return queue.problem
        for pool in NO_POOL, *queue.pools:
            guaranteed, field = queue.guaranteed_in(pool), f"pools.{pool}." if pool else ""
            if guaranteed < 0 or queue.weight <= 0:
                return f"{field}guaranteed must not be negative, and weight must be above 0"
            if any(guaranteed > limit for of, limit in queue.limits if of in (None, pool)):
                return f"{field}guaranteed is above limit; lower one or raise the other"
            if guaranteed > (left := unpromised.get(pool, guaranteed)):
                return (
                    f"it is guaranteed {gpus(guaranteed)} GPUs{self.where(pool)}, and its parent "
                    f"{queue.parent} has only {gpus(left)} left to give; raise the parent's "
                    "guarantee"
                )
        return f"it is more than {MAX_DEPTH} levels deep" if depth >= MAX_DEPTH else ""


def gpus(thousandths: int) -> str:
    return f"{thousandths / 1000:.3f}".rstrip("0").removesuffix(".")
