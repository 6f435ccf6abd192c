"""Random mixes of slices, gangs, queues, pools and priorities, beside the model autoscaler."""

import random

import pytest

from tests.autoscaling.cloud import Cloud
from tests.autoscaling.kinds import ALL, GIB
from tests.moves.builders import owned
from tests.sharing.builders import annotated
from tests.support.seeds import seeds
from vgpu_api import names
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.core.scaling.template_fits import TemplateFits

SEEDS = seeds(4)
TEMPLATES = TemplateFits([kind.template for kind in ALL])


def random_work(rng, name):
    ask = rng.choice(
        [
            {"memory": rng.choice([2, 9, 14, 30, 45, 70]) * GIB},
            {"memory": 4 * GIB, "cores": rng.choice([30, 60])},
            {"memory_percent": rng.choice([25, 60]), "gpu": rng.choice([1, 2])},
            {"memory_percent": 100, "cores": 100, "gpu": rng.choice([1, 2, 4])},
        ]
    )
    ask |= {"queue": rng.choice(["open", "capped"]), "priority": rng.choice([0, 0, 5])}
    ask["cpu"] = rng.choice([1, 7])
    size = rng.choice([1, 1, 1, 3])
    gang = {"gang": name, "size": size} if size > 1 else {}
    pods = [owned(f"{name}-{n}", **ask, **gang) for n in range(size)]
    return annotated(pods, rng.choice([{}, {}, {names.POOL: "fast"}, {names.MODELS: "T4,A100"}]))


@pytest.mark.parametrize("seed", SEEDS)
def test_all_that_may_run_gets_a_node_none_is_stranded_and_every_node_goes(seed):
    rng, cloud = random.Random(seed), Cloud(boot_s=120)
    plan = cloud.plan
    plan.add_queue("open")
    plan.add_queue("capped", limit="5", pools={"fast": {"limit": "2"}})
    for wave in range(3):
        for number in range(6):
            plan.submit(*random_work(rng, f"w{wave}{number}"))
        cloud.run(1200, every_s=120)
        assert cloud.stand_ins == {}
        for name in cloud.waiting:
            manifest, diagnosis = plan.manifests[name], plan.diagnoses[name]
            is_capped = manifest["metadata"]["labels"][names.QUEUE] == "capped"
            fits = TEMPLATES.to(plan.handlers.pending[name].pod.shape)
            assert is_capped or not fits or diagnosis.code is Code.GANG_INCOMPLETE, diagnosis
        for name in [name for name in plan.manifests if rng.random() < 0.5]:
            plan.remove(name)
    assert cloud.came
    assert cloud.stranded == []
    for name in list(plan.manifests):
        plan.remove(name)
    cloud.run(1400, every_s=200)
    assert cloud.machines == {}
