"""A progress bar that compiled code can drive."""

import functools

import jax
from jaxtyping import Array
from tqdm import tqdm

from .._jax import control
from .._jax.batching import batch_max

_EVERY = 10


class Meter:
    """Shows the steps taken and the error reached, of the slowest member if there is a batch."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def update(self, steps: Array, error: Array) -> None:
        steps, error = batch_max(steps), batch_max(error)
        control.cond(steps % _EVERY == 1, lambda: jax.debug.callback(self._show, steps, error), lambda: None)

    def close(self, steps: Array, error: Array) -> None:
        jax.debug.callback(functools.partial(self._show, last=True), batch_max(steps), batch_max(error))

    def _show(self, steps: Array, error: Array, *, last: bool = False) -> None:
        bar = tqdm(desc="Solving", unit=" steps") if self._bar is None else self._bar
        bar.set_postfix_str(f"error {float(error):.1e}", refresh=False)
        bar.update(max(0, int(steps) - bar.n))
        self._bar = None if last else bar
        if last:
            bar.close()
