"""Refusing a problem that is too large, before anything is allocated."""

from typing import Any

import numpy as np

MAX_BYTES = 8e9  # what a laptop can spare


class TooLarge(ValueError):
    """A problem past a size limit."""


def check_memory(numbers: float, dtype: Any, max_bytes: float | int, advice: str) -> None:
    """Raise if holding this many numbers at once takes more than `max_bytes`."""
    if (needed := numbers * np.dtype(dtype).itemsize) > max_bytes:
        raise TooLarge(
            f"This would need about {needed / 1e9:.3g} GB of memory, more than max_bytes = {max_bytes:.3g}. "
            f"{advice}, or raise the limit."
        )
