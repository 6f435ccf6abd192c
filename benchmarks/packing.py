"""Idle GPUs at 100% load, for each policy on each trace in a folder."""

import argparse
import concurrent.futures
import statistics
from pathlib import Path

from vgpu_cli.replay import playing, traces

NAMES = ["default", "gpushare40", "gpushare100", "multigpu20", "multigpu50", "gpuspec33", "cpu250"]


def idle(options, policy, name, seed):
    nodes = traces.read_nodes(options.folder / "openb_node_list_gpu_node.csv")
    pods = traces.read_pods(options.folder / f"openb_pod_list_{name}.csv")
    if options.gpu_pods_only:
        pods = [pod for pod in pods if pod.shape.asks]
    if options.nodes:
        nodes = dict(list(nodes.items())[seed :: len(nodes) // options.nodes][: options.nodes])
    script = playing.script_of(pods, playing.capacity_of(nodes), 100, options.departures, seed)
    packing = playing.policy_named(policy, nodes, pods, seed)
    return playing.play(policy, packing, nodes, script, moves=options.moves)[0]


def moves_per_100_arrivals(outcome):
    return 100 * outcome.moves / (outcome.placed + outcome.refused)


def refusals_of_8_gpus(outcome):
    return outcome.refused_by_class.get("8 GPUs", 0)


def main(options):
    with concurrent.futures.ProcessPoolExecutor() as pool:
        runs = {
            (policy, name): [
                pool.submit(idle, options, policy, name, seed) for seed in range(options.seeds)
            ]
            for policy in options.policies
            for name in options.traces
        }
        print(f"{'':10}", *(f"{name:>12}" for name in options.traces), "  seconds")
        for policy in options.policies:
            outcomes = [[run.result() for run in runs[policy, name]] for name in options.traces]
            means = (statistics.fmean(each.idle_percent for each in seeds) for seeds in outcomes)
            print(
                f"{policy:10}",
                *(f"{mean:12.2f}" for mean in means),
                f"  {outcomes[0][0].seconds}",
                flush=True,
            )
            details = {"  8 refused": refusals_of_8_gpus} if options.departures else {}
            details |= {"  moves/100": moves_per_100_arrivals} if options.moves else {}
            for label, figure in details.items():
                means = (statistics.fmean(map(figure, seeds)) for seeds in outcomes)
                print(label, *(f"{mean:12.2f}" for mean in means), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--policies", nargs="+", default=["room", "fgd", "best-fit", "hami"])
    parser.add_argument("--traces", nargs="+", default=NAMES)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--departures", type=float, default=0)
    parser.add_argument("--nodes", type=int, help="use only this many, evenly picked")
    parser.add_argument("--moves", action="store_true", help="every pod is movable")
    parser.add_argument("--gpu-pods-only", action="store_true")
    main(parser.parse_args())
