"""Time every public function and readout, as a user meets it. Run `python -m benchmarks.wide`."""

import argparse
import contextlib
import time
import warnings

import numpy as np

from .compare import setting
from .measure import Measurement, isolated
from .report import duration, publish, table

HEADER = ["Case", "Call", "First", "Warm", "First, `jit`", "Warm, `jit`", "NumPy"]
_WARM_SECONDS = 0.15  # spent on each entry, or one call if that is longer
_MOST_CALLS = 21


def _first_and_warm(run):
    """The result, and the seconds of the first call and of a later one."""
    import jax

    times = []
    while len(times) < 2 or (len(times) <= _MOST_CALLS and sum(times[1:]) < _WARM_SECONDS):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return result, [times[0], float(np.median(times[1:]))]


def measure(name, large, jitted):
    """A row for each call of one case, in the order of a notebook: later ones may reuse compiled code."""
    import jax
    import matplotlib

    from .calls import CASES

    matplotlib.use("agg")
    warnings.simplefilter("ignore")
    case = CASES[name](large)
    rows = []
    result = None
    with contextlib.suppress(StopIteration):
        while call := case.send(result):
            result, times = _first_and_warm(lambda: call.function(*call.arguments))
            rows.append((call, times))
    if jitted:
        for call, times in rows:
            if call.jits:
                jax.clear_caches()
                compiled = jax.jit(call.function)
                times += _first_and_warm(lambda: compiled(*call.arguments))[1]  # noqa: B023
    label = f"{name}, {'large' if large else 'small'}"
    lines = []
    for call, times in rows:
        cells = [*map(duration, times), "–", "–"][:4]
        lines.append(
            [label, call.name, *cells, duration(_first_and_warm(call.plain)[1][1]) if call.plain else "–"]
        )
    return lines


def main():
    from .calls import CASES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"any of {', '.join(CASES)}; a full run alone updates the docs"
    )
    parser.add_argument("--eager", action="store_true", help="leave out the calls under jit")
    options = parser.parse_args()
    lines = []
    for name in options.cases or CASES:
        for large in False, True:
            found = isolated(measure, (name, large, not options.eager), patience=np.inf)
            if isinstance(found, Measurement):
                raise SystemExit(f"{name}: {found.note}")
            print(*("  ".join(line) for line in found), sep="\n", flush=True)
            lines += found
    if not options.cases and not options.eager:
        publish("wide", f"{setting('jax', 'numpy')}.\n\n{table(HEADER, lines)}")


if __name__ == "__main__":
    main()
