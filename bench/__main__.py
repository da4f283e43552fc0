"""Prints our time, the fastest peer's, their ratio and the hardware's floor, for each case."""

import json
import re
import statistics
from pathlib import Path
from typing import Annotated

import torch
import typer

from bench.suites import all_cases, checked_runs
from bench.timing import measure_hardware, race
from picp_fast._utils.files import write_atomically
from picp_fast.ops.native import current_instruction_set


def main(
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    only: Annotated[
        str, typer.Option("-k", help="Run the cases whose 'work: shape' matches this regex.")
    ] = "",
    skip_peer: Annotated[
        str | None, typer.Option(help="A peer to leave out, such as 'classic compiled'.")
    ] = None,
    save: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Time each case beside its peers, in float32, once their results are found equal."""
    where = torch.device(device)
    cases = [case for case in all_cases(where) if re.search(only, f"{case.work}: {case.shape}")]
    hardware = measure_hardware(where)
    if where.type == "cuda":
        name = torch.cuda.get_device_name(where)
    else:
        name = f"{torch.get_num_threads()} threads, {current_instruction_set()}"
    name, rows = f"{name}, torch {torch.__version__}", []
    print(f"{name}: {hardware.flops / 1e9:,.0f} GFLOP/s, {hardware.bandwidth / 1e9:,.0f} GB/s measured")

    for work in dict.fromkeys(case.work for case in cases):
        print(f"\n{work:<44}{'floor ms':>9}{'ours ms':>10}{'peer ms':>10}{'ratio':>8}  fastest peer")
        group, ratios = [case for case in cases if case.work == work], []
        for case in group:
            torch.compiler.reset()  # or a peer would stop being compiled after eight shapes
            contest = case.prepare()
            times = race(checked_runs(contest, skip_peer), where)
            ours, peer = times.pop("ours"), min(times, key=times.__getitem__)
            ratios.append(times[peer] / ours)
            print(
                f"  {case.shape:<42}{hardware.floor(contest) * 1e3:9.3f}{ours * 1e3:10.3f}"
                f"{times[peer] * 1e3:10.3f}{ratios[-1]:7.1f}x  {peer}",
                flush=True,
            )
            seconds = {"floor_seconds": hardware.floor(contest), "seconds": ours, "peer_seconds": times[peer]}
            rows.append({"work": work, "shape": case.shape, "peer": peer, **seconds})
            if save:
                write_atomically(
                    save, json.dumps({"version": 1, "hardware": name, "cases": rows}, indent=1).encode()
                )
            del contest
        target = f"  target {group[0].target:g}x" if group[0].target else ""
        print(f"  {'geometric mean':<71}{statistics.geometric_mean(ratios):7.1f}x{target}")


if __name__ == "__main__":
    typer.run(main)
