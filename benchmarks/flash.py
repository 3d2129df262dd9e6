"""FlashSinkhorn, which needs PyTorch and an NVIDIA card."""

import functools

import numpy as np

from .check import marginal_error
from .measure import wait_for_turn
from .solvers import Answer


def flash(workload, backend):
    """Its dense solver takes a count of iterations, so the fewest that suffice are found first."""
    import flash_sinkhorn
    import torch
    from flash_sinkhorn.multiscale._preprocess import preprocess_coordinates

    wait_for_turn()  # it tunes its kernels by timing them
    a, x, b, y = (torch.as_tensor(part).cuda() for part in (workload.a, workload.x, workload.b, workload.y))

    def run(**options):
        loss = flash_sinkhorn.SamplesLoss(
            blur=workload.epsilon**0.5, half_cost=True, potentials=True, backend=backend, **options
        )
        f, g = (part.cpu().numpy() / workload.epsilon for part in loss(a, x, b, y))
        return Answer((f + np.log(workload.a), g + np.log(workload.b)))

    if backend == "multiscale":
        # This mode solves for centred points rounded to TF32, so its answer is checked against those.
        workload.x, workload.y = (part.cpu().numpy() for part in preprocess_coordinates(x, y, a, b))
        attempt = functools.partial(run, tol=workload.tol / 2)
        attempt()  # compiles and tunes
        return attempt
    fixed = {"use_epsilon_scaling": False, "eps": workload.epsilon, "allow_tf32": False, "autotune": True}
    for count in np.geomspace(4, 1024, 17).round():
        attempt = functools.partial(run, n_iters=int(count), **fixed)
        if marginal_error(workload, attempt().factors) <= workload.tol:
            break
    return attempt
