"""Which GPUs a pod's containers get."""

import pytest

from tests.support import builders
from tests.support.builders import container, pod
from tests.support.planning import Plan
from vgpu_api.slices import Load
from vgpu_api.vgpunodes import VGPUNodeStatus
from vgpu_operator.status import vgpunode_status


def gpus_of(allocation, name="main"):
    return [each.gpu for each in allocation.slices[name]]


@pytest.mark.parametrize(
    ("first", "second", "fits"),
    [
        pytest.param({"memory": 6000}, {"memory": 4000}, True, id="an exact fit is accepted"),
        pytest.param({"memory": 6000}, {"memory": 4001}, False, id="one MiB more is not"),
        pytest.param({"cores": 60}, {"memory": 1, "cores": 41}, False, id="compute is booked"),
        pytest.param({"gpu": 1}, {"memory": 1}, False, id="a whole GPU takes no neighbour"),
        pytest.param({"memory": 1}, {"gpu": 1}, False, id="a shared GPU is not whole"),
        pytest.param({"memory": 1, "cores": 100}, {"memory": 1}, False, id="100 cores exclude"),
        pytest.param({"memory": 1}, {"memory": 1, "cores": 100}, False, id="100 cores need it all"),
        pytest.param({"memory": 1, "cores": 99}, {"memory": 1}, True, id="99 cores share"),
    ],
)
def test_two_pods_on_one_gpu(plan, first, second, fits):
    plan.add_node("n", 10_000)
    assert plan.place(pod("first", **first))
    assert bool(plan.place(pod("second", **second))) is fits


def test_memory_alone_avoids_a_gpu_whose_compute_is_fully_booked(plan):
    plan.add_node("n", 10_000)
    plan.submit(pod("a", memory=1, cores=50), pod("b", memory=1, cores=50))
    assert len(plan.run()) == 2
    assert not plan.place(pod("c", memory=1))


def test_a_slice_never_spans_gpus_and_a_count_means_distinct_ones(plan):
    uuids = plan.add_node("n", 2048, 2048)
    assert not plan.place(pod("wide", memory=4096))
    assert not plan.place(pod("three", gpu=3, memory=1))
    assert gpus_of(plan.place(pod("two", gpu=2, memory=1001))) == uuids


def test_a_percentage_is_of_whichever_gpu_is_chosen(plan):
    plan.add_node("n", 16_000, 80_000)
    allocation = plan.place(pod("p", gpu=2, memory_percent=25))
    assert [each.memory_mib for each in allocation.slices["main"]] == [4000, 20_000]


def test_slots_limit_the_containers_on_a_gpu(plan):
    plan.add_node("n", cards=builders.gpus("n", 10_000, slots=2), allocatable={"vgpu.io/gpu": "9"})
    plan.submit(*(pod(name, memory=1) for name in "abc"))
    assert plan.run().keys() == {"a", "b"}


def test_three_halves_at_once_leave_one_waiting():
    for run in range(100):
        plan = Plan()
        plan.add_node("n", 24_576)
        plan.submit(*(pod(f"{hash((run, replica)):x}", memory=12_288) for replica in range(3)))
        assert (len(plan.run()), len(plan.diagnoses)) == (2, 1)


def test_a_gpu_is_booked_for_the_larger_phase(plan):
    plan.add_node("n", 24_576, 24_576)
    allocation = plan.place(
        pod("p", container("app", memory=4000), init=[container("init", memory=8000)])
    )
    assert gpus_of(allocation, "init") == gpus_of(allocation, "app")
    assert list(allocation.loads.values()) == [Load(8000, 0, 1)]


def test_a_sidecar_counts_beside_later_init_containers_and_the_app(plan):
    [gpu] = plan.add_node("n", 24_576)
    init = [
        container("early", memory=9000),
        container("side", memory=3000, sidecar=True),
        container("late", memory=7000),
    ]
    allocation = plan.place(pod("p", container("app", memory=1000, cores=10), init=init))
    assert allocation.loads == {gpu: Load(10_000, 10, 2)}


def test_the_app_moves_to_where_its_init_container_also_fits(plan):
    _, large = plan.add_node("n", 5000, 24_576)
    allocation = plan.place(
        pod("p", container("app", memory=4000), init=[container("init", memory=8000)])
    )
    assert gpus_of(allocation, "init") == gpus_of(allocation, "app") == [large]


def test_containers_that_defeat_a_greedy_choice_still_fit(plan):
    plan.add_node("n", 10, 10)
    sizes = [5, 4, 4, 3, 2, 2]
    assert plan.place(pod("p", *(container(f"c{n}", memory=mib) for n, mib in enumerate(sizes))))


def test_pack_fills_the_fullest_gpu_and_spread_takes_the_emptiest(plan):
    plan.add_node("a", 10_000, 10_000)
    plan.add_node("b", 10_000, 10_000)
    first = plan.place(pod("first", memory=1000))
    assert gpus_of(plan.place(pod("packed", memory=1000))) == gpus_of(first)
    spread = plan.place(pod("spread", memory=1000, annotations={"vgpu.io/placement": " Spread"}))
    assert spread.node != first.node


@pytest.mark.parametrize(
    ("annotations", "nodes"),
    [
        ({"vgpu.io/models": "A10"}, {"a10"}),
        ({"vgpu.io/models": "a100-80gb, t4"}, {"a100", "t4"}),
        ({"vgpu.io/models": "T4;A10,"}, {"a10", "t4"}),
        ({"vgpu.io/models": "NVIDIA", "vgpu.io/not-models": "A10"}, {"a100"}),
        ({"vgpu.io/gpus": builders.gpus("t4", 1)[0]["uuid"].upper()}, {"t4"}),
        ({"vgpu.io/not-gpus": builders.gpus("t4", 1)[0]["uuid"]}, {"a10", "a100"}),
    ],
)
def test_models_match_on_whole_words_and_uuids_exactly(plan, annotations, nodes):
    for name, model in ("a10", "NVIDIA A10"), ("a100", "NVIDIA A100-SXM4-80GB"), ("t4", "Tesla T4"):
        plan.add_node(name, cards=builders.gpus(name, 10_000, model=model))
    assert plan.feasible(pod("p", memory=1, annotations=annotations)) == nodes


def test_a_cordon_may_name_an_index_and_one_that_names_nothing_is_reported(plan):
    plan.add_node("n", cards=(cards := builders.gpus("n", 10_000, 20_000)))
    plan.set_vgpunode(builders.vgpunode("n", cards) | {"spec": {"cordonedGPUs": ["0", "typo"]}})
    assert gpus_of(plan.place(pod("p", memory=10_000))) == [cards[1]["uuid"]]
    assert "has typo" in vgpunode_status.summary(plan.view.node("n"), VGPUNodeStatus())["reason"]


def test_a_node_whose_agent_offers_no_slots_is_not_ready(plan):
    cards = builders.gpus("n", 10_000)
    plan.add_node("n", cards=cards)
    plan.set_vgpunode(builders.vgpunode("n", [card | {"slots": 0} for card in cards]))
    assert "no slots" in plan.view.node("n").unready


def test_unhealthy_and_cordoned_gpus_take_nothing(plan):
    cards = builders.gpus("n", 10_000, 10_000, 20_000)
    cards[0]["healthy"] = False
    plan.add_node("n", cards=cards)
    plan.set_vgpunode(
        builders.vgpunode("n", cards) | {"spec": {"cordonedGPUs": [cards[1]["uuid"]]}}
    )
    assert gpus_of(plan.place(pod("p", memory=9000))) == [cards[2]["uuid"]]


@pytest.mark.parametrize("resource", ["vgpu.io/gpu", "vgpu.io/memory", "vgpu.io/cores"])
@pytest.mark.parametrize("amount", ["0", None])
def test_a_node_needs_all_three_resources(plan, resource, amount):
    plan.add_node("lacking", 10_000, allocatable={resource: amount})
    plan.add_node("ready", 10_000, allocatable={"vgpu.io/memory-percent": None})
    assert plan.feasible(pod("p", memory_percent=10)) == {"ready"}


def test_with_scaled_memory_no_slice_exceeds_the_physical_gpu(plan):
    plan.add_node(
        "n",
        cards=builders.gpus("n", 20_000, maxSliceMiB=10_000),
        allocatable={"vgpu.io/memory-percent": "200"},
    )
    assert not plan.place(pod("huge", memory=10_001))
    plan.submit(pod("a", memory=10_000), pod("b", memory_percent=100), pod("c", memory=1))
    assert {name: each.slices["main"][0].memory_mib for name, each in plan.run().items()} == {
        "a": 10_000,
        "b": 10_000,
    }


def test_a_gpu_that_a_foreign_process_holds_is_not_whole(plan):
    plan.add_node("squatted", cards=builders.gpus("squatted", 12_576, foreignMiB=12_000))
    assert not plan.place(pod("p", gpu=1))
    assert "12000 MiB held outside any slice" in plan.diagnoses["p"].message
    plan.add_node("display", cards=builders.gpus("display", 24_276, foreignMiB=300))
    assert plan.run()["p"].node == "display"
