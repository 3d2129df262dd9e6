"""A progress bar that compiled code can drive."""

import jax
from jax import lax
from jaxtyping import Array
from tqdm.auto import tqdm

from .._batching import batch_max

_EVERY = 10


class Meter:
    """Shows the steps taken and the error reached, of the slowest member if there is a batch."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def update(self, steps: Array, error: Array) -> None:
        steps, error = batch_max(steps), batch_max(error)
        lax.cond(steps % _EVERY == 1, lambda: jax.debug.callback(self._show, steps, error), lambda: None)

    def close(self, steps: Array, error: Array) -> None:
        jax.debug.callback(self._finish, batch_max(steps), batch_max(error))

    def _show(self, steps: Array, error: Array) -> tqdm:
        if self._bar is None:
            self._bar = tqdm(desc="Solving", unit=" steps")
        self._bar.set_postfix_str(f"error {float(error):.1e}", refresh=False)
        self._bar.update(max(0, int(steps) - self._bar.n))
        return self._bar

    def _finish(self, steps: Array, error: Array) -> None:
        self._show(steps, error).close()
        self._bar = None
