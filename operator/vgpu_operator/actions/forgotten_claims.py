"""Has the controller manager look again at the claims that are reserved for pods that are gone.

It looks only when a claim or one of its pods changes. So it leaves a claim allocated for good if
a pod came and went while its watch of pods was broken.
"""

import asyncio
from collections.abc import Iterator

from vgpu_operator.watch.resource_claims import ResourceClaims
from vgpu_operator.writing import takeover
from vgpu_operator.writing.writer import Writer

_LOOK_EVERY_S = 10


async def point_out(writer: Writer, known: ResourceClaims) -> None:
    """Touches each such claim once, when two looks in a row have found it."""
    writer = writer.share()
    found: set[tuple[str, str]] = set()
    touched: set[tuple[str, str]] = set()
    while True:
        await asyncio.sleep(_LOOK_EVERY_S)
        before, found = found, set(_claims_of_unknown_pods(known))
        lasting = found & before
        await takeover.touch_claims(writer, {key for key, _ in lasting - touched})
        touched = lasting


def _claims_of_unknown_pods(known: ResourceClaims) -> Iterator[tuple[str, str]]:
    """Yields each claim's key with the pod's UID."""
    for key, claim in known.items.items():
        for consumer in claim.status.reserved_for:
            is_known = consumer.uid in known.bound.pods or consumer.uid in known.waiting.pods
            if consumer.resource == "pods" and not is_known:
                yield key, consumer.uid
