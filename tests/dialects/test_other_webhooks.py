"""A pod gets the same whichever webhook adds a container to it, before ours or after."""

import base64
import datetime
import itertools
import json
import os
import random
import ssl

import pytest
from aiohttp import web

from tests.dialects.builders import hami, kai, koordinator, volcano
from tests.support.builders import container, pod
from tests.support.cluster import eventually
from tests.support.webhook import CONFIGURATIONS, PLAIN, dry_run
from vgpu_cli.local.processes import free_port
from vgpu_operator.webhook import certificates

BEFORE, AFTER = "a-injector", "z-injector"  # The API server calls them in the order of their names.
ORDERS = [*itertools.product((BEFORE, AFTER), ("0", "-"))]


async def inject(request):
    """Adds the container that the pod's annotation holds, at the place that it names."""
    review = await request.json()
    target = review["request"]["object"]
    kind, place, added = json.loads(target["metadata"]["annotations"]["inject"])
    path = f"/spec/{kind}/{place}" if kind in target["spec"] else f"/spec/{kind}"
    patch = [{"op": "add", "path": path, "value": added if kind in target["spec"] else [added]}]
    response = {"uid": review["request"]["uid"], "allowed": True, "patchType": "JSONPatch"}
    response["patch"] = base64.b64encode(json.dumps(patch).encode()).decode()
    return web.json_response(review | {"response": response})


@pytest.fixture
async def injectors(cluster):
    now, port = datetime.datetime.now(datetime.UTC), free_port()
    files = certificates.renewed({}, ["127.0.0.1"], datetime.timedelta(days=1), now)
    pem = cluster.folder / "injector.pem"
    pem.write_bytes(files[certificates.CERTIFICATE] + files[certificates.KEY])
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    app = web.Application()
    app.router.add_post("/", inject)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context).start()
    bundle = base64.b64encode(certificates.bundle(files)).decode()
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    for name in BEFORE, AFTER:
        webhook = {
            "name": "inject.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": f"https://127.0.0.1:{port}/", "caBundle": bundle},
            "rules": [rule | {"resources": ["pods"]}],
            "objectSelector": {"matchLabels": {"injector": name}},
        }
        await cluster.create(CONFIGURATIONS, {"metadata": {"name": name}, "webhooks": [webhook]})

    async def is_called():
        stored = await dry_run(cluster, injected(hami(), container("added"), (AFTER, "-")))
        return isinstance(stored, dict) and len(stored["spec"]["containers"]) == 2

    await eventually(is_called)
    yield
    for name in BEFORE, AFTER:
        await cluster.delete(f"{CONFIGURATIONS}/{name}")
    await runner.cleanup()


def injected(manifest, added, order, kind="containers"):
    injector, place = order
    annotations = {"inject": json.dumps([kind, place, added])}
    metadata = manifest["metadata"] | {"labels": {"injector": injector}}
    metadata["annotations"] = metadata["annotations"] | annotations
    return manifest | {"metadata": metadata}


async def outcome(cluster, *injection):
    """Returns the stored pod without regard to its containers' order."""
    if isinstance(stored := await dry_run(cluster, injected(*injection)), str):
        return "refused" if "denied the request" in stored else pytest.fail(stored)
    spec, annotations = stored["spec"], stored["metadata"]["annotations"]
    containers = [*spec.pop("initContainers", ()), *spec.pop("containers")]
    ours = {key: value for key, value in annotations.items() if key.startswith("vgpu.io/")}
    ours["vgpu.io/asked"] = json.loads(ours.get("vgpu.io/asked", "{}"))
    ours["vgpu.io/asked"].pop("schedulerName", None)
    return {each["name"]: each for each in containers} | {"spec": spec, "annotations": ours}


def limits_of(stored, name):
    return stored[name]["resources"].get("limits", {})


async def test_kai_means_the_authors_first_container_and_a_default_reaches_an_added_one(
    cluster, start_adopting, injectors, limit
):
    await start_adopting()
    for order in ORDERS:
        stored = await outcome(cluster, kai(gpu_fraction="0.5"), container("proxy"), order)
        assert limits_of(stored, "main")["vgpu.io/memory-percent"] == "50"
        assert limits_of(stored, "proxy") == {}
        assert stored["proxy"]["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    await limit({"type": "Container", "default": {"nvidia.com/gpu": 0}})
    without_count = container("added") | {"resources": {"limits": {"nvidia.com/gpumem": "700"}}}
    for order in ORDERS:
        stored = await outcome(cluster, hami(gpu=1), without_count, order)
        assert limits_of(stored, "added")["vgpu.io/gpu"] == "0"


def any_pod(rng):
    mib = rng.randrange(1000, 9000)
    manifest = rng.choice(
        [
            hami(gpu=rng.randrange(3)),
            hami({"nvidia.com/use-gputype": "A100"}, gpumem=mib),
            volcano(number=1, memory=mib),
            volcano(),
            koordinator(gpu=rng.randrange(1, 100)),
            kai(gpu_memory=str(mib)),
            pod("p", memory=mib, spec=PLAIN),
            pod("p", spec=PLAIN),
        ]
    )
    if rng.random() < 0.2:
        manifest["spec"]["containers"][0]["env"] = [{"name": "CUDA_DISABLE_CONTROL", "value": "1"}]
    if rng.random() < 0.3:
        manifest["spec"]["containers"].append(container("second"))
    if rng.random() < 0.2:
        manifest["spec"]["nodeName"] = "n"
    return manifest


def any_container(rng):
    in_hamis_words = {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "700"}
    limits = rng.choice([{}, {}, in_hamis_words, {"vgpu.io/memory": "700Mi"}])
    return container("added") | {"resources": {"limits": limits}}


async def test_the_order_of_webhooks_and_containers_changes_nothing(
    cluster, start_adopting, injectors, limit
):
    await start_adopting("--gpu-operator", "--tolerate=gpu")
    rng, count, admitted = random.Random(1), int(os.environ.get("ORDER_PODS", "30")), 0
    for default in None, 0, 1:
        if default is not None:
            await limit({"type": "Container", "default": {"nvidia.com/gpu": default}})
        for _ in range(count):
            manifest, added = any_pod(rng), any_container(rng)
            kind = rng.choice(["containers", "containers", "initContainers"])
            first, *others = [await outcome(cluster, manifest, added, o, kind) for o in ORDERS]
            assert others == [first] * len(others), (default, manifest, added)
            admitted += first != "refused"
    assert admitted > 2 * count
