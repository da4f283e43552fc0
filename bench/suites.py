"""All cases, and the check that comes before any timing."""

import torch
from torch._dynamo.exc import BackendCompilerFailed

from bench import (
    accelerate,
    blocks,
    calibration,
    elasticity,
    features,
    formulas,
    layers,
    matrix,
    portable,
    quantile,
    residual,
    training,
    variants,
)
from bench.case import Case, Contest, Run


def all_cases(device: torch.device) -> list[Case]:
    torch.backends.cudnn.allow_tf32 = False  # or the peers' convolutions would run in TF32
    return [
        case
        for suite in (
            layers,
            blocks,
            training,
            portable,
            features,
            formulas,
            variants,
            accelerate,
            residual,
            elasticity,
            quantile,
            calibration,
            matrix,  # last, since it changes how malloc behaves
        )
        for case in suite.cases(device)
    ]


def checked_runs(contest: Contest, skip: str | None = None) -> dict[str, Run]:
    """Each side's run, ours first, once its result has been found equal to ours."""
    runs, expected = {"ours": contest.ours}, contest.ours().clone()
    for name, run in contest.peers.items():
        if name == skip:
            continue
        try:
            result = run()
        except BackendCompilerFailed:  # as on some backward passes through complex numbers
            print(f"  ({name} does not compile)")
            continue
        runs[name] = run
        distance = (result.to(expected).view_as(expected) - expected).norm() / expected.norm()
        if name not in contest.unchecked and not distance <= contest.tolerance:
            raise AssertionError(f"{name} differs from our result by {distance:.1e} of its norm")
    return runs
