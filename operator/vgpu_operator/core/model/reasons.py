"""Why a node will not do, and what could change that."""

import enum
import functools
import operator
import re
from typing import NamedTuple


class ClusterEvent(enum.Flag):
    """The changes that can lift a refusal. A change to a Node or its GPUs can lift any."""

    NONE = 0
    ROOM = enum.auto()  # A pod left the node.
    PODS = enum.auto()  # A pod that a rule is about came, left or changed, on any node.
    STORAGE = enum.auto()  # A storage object changed, or a pod gave up a claim.
    QUOTA = enum.auto()  # A pod left, or a queue changed.
    TOTALS = enum.auto()  # The same, for a request that depends on what the whole cluster has left.
    NAMESPACE = enum.auto()  # A pod of its namespace left, or a ResourceQuota there changed.
    CLAIMS = enum.auto()  # A pod that holds a ResourceClaim came, left or changed.


class Reason(NamedTuple):
    """Why a filter refuses a node, and what could change that."""

    text: str  # Completes "3 nodes …".
    retry_on: ClusterEvent = ClusterEvent.NONE


CAPPED = Reason("over a limit or a quota too", ClusterEvent.QUOTA | ClusterEvent.NAMESPACE)


class Code(enum.StrEnum):
    """The public name of a diagnosis. A pod gets the first that applies."""

    INVALID = "Invalid"
    QUEUE_MISSING = "QueueMissing"
    QUEUE_INVALID = "QueueInvalid"
    GROUP_MISSING = "GroupMissing"
    GANG_INCOMPLETE = "GangIncomplete"
    WAITING_FOR_VICTIMS = "WaitingForVictims"
    VOLUME_NOT_READY = "VolumeNotReady"
    CLAIM_NOT_READY = "ClaimNotReady"
    NEVER_FITS = "NeverFits"
    OVER_QUOTA = "OverQuota"
    OVER_LIMIT = "OverLimit"
    MIN_RESOURCES = "MinResources"
    RESERVED = "Reserved"
    FENCED = "Fenced"
    FRAGMENTED = "Fragmented"
    NO_CAPACITY = "NoCapacity"
    PROVISIONING = "Provisioning"
    BIND_FAILED = "BindFailed"


class Eviction(enum.StrEnum):
    """What evicting other pods can do for a request."""

    NOT_NEEDED = "NotNeeded"
    PLANNED = "Planned"
    MOVES = "Moves"
    POLICY_NEVER = "PolicyNever"
    OVER_GUARANTEE = "OverGuarantee"
    REPLACES_IDLE = "ReplacesIdle"
    NO_LEGAL_VICTIMS = "NoLegalVictims"
    BLOCKED_BY_PDB = "BlockedByPDB"
    BLOCKED_BY_MIN_RUNTIME = "BlockedByMinRuntime"
    WOULD_NOT_HELP = "WouldNotHelp"
    SEARCH_BUDGET = "SearchBudget"


class Rule(enum.StrEnum):
    """The rule by which a pod is evicted."""

    PREEMPTION = "preemption"
    RECLAIM = "reclaim"
    MOVE = "move"
    RESUMPTION = "resumption"
    RESERVATION = "reservation"
    IDLE = "idle"
    GANG_TIMEOUT = "gang-timeout"
    GANG_REPAIR = "gang-repair"
    QUOTA_ORDER = "quota-order"
    WATCHDOG = "watchdog"
    GPU_GONE = "gpu-gone"


_IN_WORDS = {
    Eviction.NOT_NEEDED: "They are leaving anyway.",
    Eviction.PLANNED: "It evicts {}.",
    Eviction.MOVES: "It moves {}.",
    Eviction.POLICY_NEVER: "Its preemptionPolicy is Never.",
    Eviction.OVER_GUARANTEE: "It would exceed its queue's guarantee, so it cannot reclaim.",
    Eviction.REPLACES_IDLE: (
        "It replaces a pod that was evicted as idle, so it evicts nobody. If it is needed now, "
        "delete it: the next one may."
    ),
    Eviction.NO_LEGAL_VICTIMS: "There is nobody that it may evict.",
    Eviction.BLOCKED_BY_PDB: "Evicting would help, but {} forbids it.",
    Eviction.BLOCKED_BY_MIN_RUNTIME: "Evicting would help, but minRuntime forbids it until {}.",
    Eviction.WOULD_NOT_HELP: "Evicting those that it may would not help.",
    Eviction.SEARCH_BUDGET: "The search for pods to evict was too large to finish.",
}


_CODES = re.compile(rf" \[({'|'.join(Code)})(?:, (\w+))?\]$")


def codes_in(text: str) -> tuple[str, str]:
    """Reads back the two codes that end a diagnosis's text. Each is empty where it is absent."""
    found = _CODES.search(text)
    return (found[1], found[2] or "") if found else ("", "")


class Diagnosis(NamedTuple):
    """Why a pod has no node. Its text goes onto the pod, so it names no other namespace's pod."""

    code: Code
    message: str
    causes: frozenset[Reason] = frozenset()
    eviction: Eviction | None = None
    obstacle: str = ""  # The victims, the budget that protects them, or until when they are young.
    retry_at: int = 0  # When time alone changes the outcome, on the API server's clock.
    withheld: str = ""  # The names that the text leaves out. They are for administrators.

    @property
    def text(self) -> str:
        """The text ends with the codes, which are also the labels of the metrics."""
        if self.eviction is None:
            return f"{self.message} [{self.code}]"
        words = _IN_WORDS[self.eviction].format(self.obstacle)
        return f"{self.message} {words} [{self.code}, {self.eviction}]"

    @property
    def lacks_room(self) -> bool:
        """Whether it waits only for other pods to end."""
        return self.code in (Code.NO_CAPACITY, Code.FRAGMENTED, Code.FENCED, Code.RESERVED)

    @property
    def lacks_a_node(self) -> bool:
        """Whether another node could help."""
        lacks_capacity = self.lacks_room or self.code in (Code.NEVER_FITS, Code.MIN_RESOURCES)
        return lacks_capacity and CAPPED not in self.causes

    @property
    def retry_on(self) -> ClusterEvent:
        causes = self.causes & {CAPPED} if self.code is Code.NEVER_FITS else self.causes
        return functools.reduce(
            operator.or_, (cause.retry_on for cause in causes), ClusterEvent.NONE
        )

    def is_like(self, other: "Diagnosis | None") -> bool:
        """Whether the two differ in their numbers at most."""
        return (
            other is not None
            and (self.code, self.causes, self.eviction)
            == (other.code, other.causes, other.eviction)
            and (
                self.eviction is not Eviction.BLOCKED_BY_MIN_RUNTIME
                or self.obstacle == other.obstacle
            )
            and (bool(self.causes) or self.message == other.message)
        )
