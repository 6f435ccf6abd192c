"""The HTTPS server of the mutating webhook."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from vgpu_api.process import probes
from vgpu_operator.webhook.bindings import BindingReviewer
from vgpu_operator.webhook.claims import ClaimReviewer
from vgpu_operator.webhook.devices import DeviceReviewer
from vgpu_operator.webhook.reviews import Reviewer
from vgpu_operator.webhook.trust import WebhookTrust

_LARGEST_REVIEW = 8 * 2**20  # An old and a new pod, each as large as the API server takes.
_LARGEST_ORDINARY_REVIEW = 16 * 2**10


class WebhookServer:
    """Receives the API server's calls, and has them answered in two threads.

    A huge pod can take seconds to review. It must hold up neither the event loop, which also renews
    the Lease, nor the ordinary pods. So those have one thread, and the large ones have the other.
    """

    def __init__(
        self,
        trust: WebhookTrust,
        *reviewers: Reviewer | BindingReviewer | ClaimReviewer | DeviceReviewer,
    ) -> None:
        self._trust = trust
        self._reviewers = {step: each for each in reviewers for step in each.steps}
        self._listening = False
        self._ordinary = ThreadPoolExecutor(1, "reviews")
        self._large = ThreadPoolExecutor(1, "large-reviews")

    @property
    def problem(self) -> str | None:
        return self._trust.problem if self._listening else "the webhook is not listening yet"

    async def run(self) -> None:
        app = web.Application(client_max_size=_LARGEST_REVIEW)
        app.router.add_post(f"/{{step:{'|'.join(self._reviewers)}}}", self._answer)
        async with probes.listening(app, self._trust.options.endpoint, self._trust.context):
            self._listening = True
            try:
                await self._trust.run()
            finally:
                self._listening = False

    async def _answer(self, request: web.Request) -> web.Response:
        step, review = request.match_info["step"], await request.read()
        thread = self._large if len(review) > _LARGEST_ORDINARY_REVIEW else self._ordinary

        def answer(work: Callable[[], bytes]) -> web.Response:
            if request.transport is None:  # The caller gave up while this waited for its turn.
                return web.Response(status=408)
            return web.Response(body=work(), content_type="application/json")

        try:
            if isinstance(reviewer := self._reviewers[step], ClaimReviewer):
                work = await reviewer.prepare(step, review)
            else:
                work = functools.partial(reviewer.answer, step, review)
            return await asyncio.get_running_loop().run_in_executor(thread, answer, work)
        except ValueError as error:
            return web.Response(status=400, text=f"not an AdmissionReview of a pod: {error}\n")
