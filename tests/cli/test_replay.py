"""`vgpu replay`, on small made-up traces."""

import collections
import csv
import json
import random

import pytest
from typer.testing import CliRunner

from vgpu_cli.main import app

NODES = "sn,cpu_milli,memory_mib,gpu,model\nn0,8000,32768,2,T4\nn1,8000,32768,1,A10\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
PODS = f"{HEADER}two,1000,1024,2,1000,\npart,1000,1024,1,400,A10\nlate,1000,1024,1,700,\n"
PODS += "plain,1000,1024,0,0,\n"


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, nodes=NODES, pods=PODS):
        (tmp_path / "nodes.csv").write_bytes(nodes.encode())
        (tmp_path / "pods.csv").write_bytes(pods.encode())
        files = "--nodes=nodes.csv", "--pods=pods.csv", "--placements=out.csv"
        return CliRunner().invoke(app, ["replay", *files, *flags])

    return run


@pytest.fixture
def placements(tmp_path):
    return lambda: list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))[1:]


def outcomes(result):
    assert result.exit_code == 0, result.output
    return {each["policy"]: each for each in json.loads(result.stdout)["outcomes"]}


def random_trace(seed, nodes, pods):
    rng = random.Random(seed)
    kinds = [(32_000, 2, "T4"), (96_000, 8, "G2"), (64_000, 4, "V100")]
    hosts = {f"n{n}": rng.choice(kinds) for n in range(nodes)}
    shapes = [(4000, 1, 300, ""), (4000, 1, 470, ""), (8000, 1, 810, ""), (2000, 1, 160, "T4")]
    shapes += [(12_000, 1, 1000, ""), (32_000, 4, 1000, "G2|V100"), (16_000, 0, 0, "")]
    asks = {f"p{n}": rng.choices(shapes, [3, 3, 3, 2, 4, 1, 2])[0] for n in range(pods)}
    files = {
        "nodes": NODES.splitlines(keepends=True)[0]
        + "".join(f"{name},{cpu},99999,{gpus},{m}\n" for name, (cpu, gpus, m) in hosts.items()),
        "pods": HEADER
        + "".join(f"{name},{cpu},0,{n},{g},{m}\n" for name, (cpu, n, g, m) in asks.items()),
    }
    return hosts, asks, files


def test_a_replay_reports_idle_gpus_refusals_and_placements(replay, placements):
    room = outcomes(replay("-o", "json"))["room"]
    assert room["idlePercent"] == 20
    assert room["refusedByClass"] == {"part of a GPU": 1}
    assert placements()[:3] == [["two", "n0", "0|1"], ["part", "n1", "0"], ["late", "", ""]]
    assert "20.00%" in replay().stdout


@pytest.mark.parametrize("policy", ["room", "room-gpu-only", "fgd", "best-fit", "hami"])
@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_overbooked_and_a_pod_that_fits_is_placed(replay, placements, policy, seed):
    hosts, asks, files = random_trace(seed, 12, 110)
    outcome = outcomes(replay("--policy", policy, "-o", "json", **files))[policy]
    cpu_left = {name: cpu for name, (cpu, _, _) in hosts.items()}
    used = collections.Counter()
    for name, node, gpus in placements():
        cpu, count, milli, models = asks[name]
        fitting = [
            host
            for host, (_, cards, model) in hosts.items()
            if cpu <= cpu_left[host]
            and (not models or model in models.split("|"))
            and sum(used[host, str(n)] + milli <= 1000 for n in range(cards)) >= count
        ]
        assert node in fitting if fitting else not node
        if node:
            cpu_left[node] -= cpu
            used.update({(node, gpu): milli for gpu in gpus.split("|") if gpu})
    capacity = 1000 * sum(cards for _, cards, _ in hosts.values())
    assert max(used.values()) <= 1000
    assert outcome["refused"] > 0
    assert outcome["idlePercent"] == pytest.approx(100 - 100 * used.total() / capacity, abs=0.01)


def test_moves_leave_less_idle_and_overbook_nothing(replay, placements):
    hosts, asks, files = random_trace(3, 12, 110)
    without, moving = (
        outcomes(replay("-ojson", *flags, **files))["room"] for flags in ([], ["--moves"])
    )
    assert without["moves"] == 0 < moving["moves"]
    assert moving["idlePercent"] < without["idlePercent"]
    used, cpu = collections.Counter(), collections.Counter()
    for name, node, gpus in filter(lambda row: row[1], placements()):
        cpu[node] += asks[name][0]
        used.update({(node, gpu): asks[name][2] for gpu in gpus.split("|") if gpu})
    assert max(used.values()) <= 1000
    assert all(amount <= hosts[node][0] for node, amount in cpu.items())
    assert "MOVES" in replay("--moves").stdout


def test_the_default_strands_less_than_best_fit_and_the_model_of_hami(replay):
    flags = "--policy=room", "--policy=best-fit", "--policy=hami", "--load=100", "-ojson"
    results = outcomes(replay(*flags, **random_trace(7, 80, 300)[2]))
    idle = {policy: each["idlePercent"] for policy, each in results.items()}
    assert idle["room"] < min(idle["best-fit"], idle["hami"])


def test_a_seed_decides_the_result_and_departures_make_room(replay, placements):
    files, runs = random_trace(1, 12, 40)[2], []
    for flags in ["--seed=1"], ["--seed=1"], ["--seed=2"], ["--seed=1", "--departures=2"]:
        assert replay("--load=100", *flags, **files).exit_code == 0
        runs.append([row for row in placements() if row[1]])
    assert runs[0] == runs[1] != runs[2]
    assert len(runs[3]) > 2 * len(runs[0])


@pytest.mark.parametrize(
    "saved",
    [
        PODS.replace(",", ";"),
        PODS.replace(",", "\t").replace("\n", "\r\n"),
        "\ufeff" + PODS.replace(HEADER, HEADER.upper()).replace("A10", "a10"),
        "Pods in March\n\n" + PODS.replace("\n", "\n,,,,,\n"),
        PODS.replace(",", ", ").replace("400", "400.0"),
        PODS.replace("400", "4.00E+02"),
    ],
    ids=["semicolons", "tabs", "letter case", "title and empty rows", "spaces", "exponents"],
)
def test_a_file_as_people_save_it_gives_the_same_result(replay, placements, saved):
    replay()
    clean = placements()
    assert replay(pods=saved).exit_code == 0
    assert placements() == clean


@pytest.mark.parametrize(
    ("pods", "words"),
    [
        (PODS.replace("400", "0.4"), "row 3, column gpu_milli"),
        (PODS.replace("late,1000", "late,1.000"), "row 4, column cpu_milli"),
        (PODS.replace("num_gpu", "gpus"), "no column num_gpu"),
        (PODS + "Total,9000,9000,5,1000,\n", "looks like a row of totals"),
        (HEADER, "lists no pods"),
    ],
)
def test_a_bad_value_is_named(replay, pods, words):
    result = replay(pods=pods)
    assert result.exit_code != 0
    assert words in result.output


def test_a_name_stays_text_in_a_spreadsheet(replay, placements):
    replay(pods=PODS.replace("two", "=1+1"))
    assert placements()[0][0] == "'=1+1"


def test_the_plot_names_each_policy(replay, tmp_path):
    assert replay("--policy=all", "--plot=idle.svg").exit_code == 0
    assert all(name in (tmp_path / "idle.svg").read_text() for name in ("room", "fgd", "hami"))


def test_fgd_places_a_trace_in_which_gpus_are_rare(replay):
    pods = HEADER + "".join(f"p{n},10,10,0,0,\n" for n in range(99)) + "rare,10,10,1,500,\n"
    result = replay("--policy=fgd", "-o", "json", pods=pods)
    assert '"refused":0' in result.stdout.replace(" ", "")
