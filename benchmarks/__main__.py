"""Time each workload beside the peers, print the tables, and write them to docs/benchmarks.md."""

import argparse

from .ceilings import shares
from .compare import details, race, setting, summary
from .report import publish
from .rows import ROWS
from .solvers import OURS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help=f"any of {', '.join(ROWS)}; a full run alone updates the docs"
    )
    parser.add_argument("--solvers", default="", help="run only the peers whose names contain this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=240, help="the most seconds allowed to any call")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")

    rows = {}
    for name in options.rows or ROWS:
        chosen = {k: v for k, v in ROWS[name].solvers.items() if k == OURS or options.solvers in k}
        rows[name] = ROWS[name]._replace(solvers=chosen)
    races = race(rows, options.seed, options.timeout)
    headline = f"{setting('jax', 'ott-jax', 'pot')}; seed {options.seed}.\n\n{summary(races)}"
    print(f"\n{headline}")
    if not options.rows and not options.solvers:
        publish("speed", headline)
        publish("solvers", details(races))
        # A sweep of the large rows goes through a lattice or a shortlist, and has no fixed work.
        swept = [name for name in rows if name not in ("training", "large3", "large64")]
        solves = {name: (rows[name], races[name][OURS]) for name in swept}
        publish("ceilings", shares(solves, side=2000))


if __name__ == "__main__":
    main()
