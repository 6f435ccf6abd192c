"""The DRA driver's gRPC service."""

import logging
from typing import Any

from vgpu_agent import metrics
from vgpu_agent.dra.claims import Claims
from vgpu_api.client.failures import KubeError
from vgpu_api.errors import InvalidError
from vgpu_protos import dra_pb2 as pb
from vgpu_protos import dra_pb2_grpc as rpc

log = logging.getLogger(__name__)


class DraPlugin(rpc.DRAPluginServicer):
    """Translates between the kubelet's protobufs and the agent's own types.

    Each claim has an answer of its own, which the kubelet shows in the pod's events.
    """

    def __init__(self, claims: Claims) -> None:
        self._claims = claims

    async def NodePrepareResources(
        self, request: pb.NodePrepareResourcesRequest, context: Any
    ) -> pb.NodePrepareResourcesResponse:
        answers = {claim.uid: await self._prepare(claim) for claim in request.claims}
        return pb.NodePrepareResourcesResponse(claims=answers)

    async def NodeUnprepareResources(
        self, request: pb.NodeUnprepareResourcesRequest, context: Any
    ) -> pb.NodeUnprepareResourcesResponse:
        answers = {claim.uid: self._unprepare(claim) for claim in request.claims}
        return pb.NodeUnprepareResourcesResponse(claims=answers)

    async def _prepare(self, claim: pb.Claim) -> pb.NodePrepareResourceResponse:
        try:
            devices = await self._claims.prepare(claim.namespace, claim.name, claim.uid)
        except (InvalidError, KubeError, OSError) as error:
            metrics.ALLOCATIONS.labels("refused").inc()
            refusal = f"claim {claim.namespace}/{claim.name} gets no slice: {error}"
            log.warning("%s", refusal)
            return pb.NodePrepareResourceResponse(error=refusal)
        metrics.ALLOCATIONS.labels("granted").inc()
        answer = pb.NodePrepareResourceResponse()
        for each in devices:
            answer.devices.add(
                request_names=[each.request],
                pool_name=each.id.pool,
                device_name=each.id.device,
                cdi_device_ids=each.cdi_names,
            )
        return answer

    def _unprepare(self, claim: pb.Claim) -> pb.NodeUnprepareResourceResponse:
        try:
            self._claims.unprepare(claim.uid)
        except OSError as error:
            log.warning("cannot unprepare claim %s/%s: %s", claim.namespace, claim.name, error)
            return pb.NodeUnprepareResourceResponse(error=str(error))
        return pb.NodeUnprepareResourceResponse()
