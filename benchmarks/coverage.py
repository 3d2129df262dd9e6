"""How often a fit is confidently wrong. Run `python -m benchmarks.coverage`, or name some of its rows.

Each row draws data from a known process 40 times, and fits one parameter with default options.
"""

import functools
import sys

import numpy as np
from scipy.linalg import expm

import sbridge_jax as sb

from .report import publish, table

SEEDS = 40
PARTICLES = 100
REGIONS = 20
RATE = 0.05
LINE = np.linspace(-6, 6, 41)


def regions(rng):
    """Their distances, their sizes, and the chances of a year's moves under gravity."""
    places = rng.uniform(0, 1000, (REGIONS, 2))
    distances = np.linalg.norm(places[:, None] - places, axis=2)
    sizes = np.round(rng.lognormal(12, 1, REGIONS))
    pulls = sizes / np.where(distances > 0, distances, np.inf) ** 2
    return distances, sizes, expm(RATE * (pulls / pulls.sum(axis=1, keepdims=True) - np.eye(REGIONS)))


def moved(rng, people, chances, scatter):
    """A table in which each move is more or less likely than the model says, by the factor `scatter`."""
    chances = chances * np.where(np.eye(REGIONS), 1, rng.lognormal(-(scatter**2) / 2, scatter, chances.shape))
    return rng.multinomial(people.astype(int), chances / chances.sum(axis=1, keepdims=True))


def flows(rng, scatter=0.0, unknown=0.0, stayers=True):
    distances, sizes, chances = regions(rng)
    counts = moved(rng, sizes, chances, scatter)
    seen = np.where(rng.uniform(size=counts.shape) < unknown, np.nan, counts)
    evidence = sb.Flows(seen if stayers else seen * (1 - np.eye(REGIONS)))
    return RATE, [counts.sum(axis=1), counts.sum(axis=0)], sb.Jump.gravity(distances, sizes), evidence


def censuses(rng, scatter=0.0, growth=0.0):
    distances, sizes, chances = regions(rng)
    after = np.round(moved(rng, sizes, chances, scatter).sum(axis=0) * rng.lognormal(0, growth, REGIONS))
    return RATE, [sizes, after], sb.Jump(sb.Jump.gravity(distances, sizes).matrix()), sb.NoDrift()


def wander(rng, epsilon, same, dimension=2, size=PARTICLES):
    """A standard normal cloud at the times 0, 1/2 and 1: the `same` individuals, or independent samples."""

    def paths():
        spreads = np.sqrt([1, epsilon / 2, epsilon / 2])[:, None, None]
        return np.cumsum(spreads * rng.normal(size=(3, size, dimension)), axis=0)

    return paths() if same else np.stack([paths()[k] for k in range(3)])


def snapshots_of(points, binned):
    if binned:
        return [
            sb.Grid(np.bincount(np.abs(x - LINE).argmin(axis=1), minlength=len(LINE)), LINE) for x in points
        ]
    return list(map(sb.Cloud, points))


def holdout(rng, epsilon, same, binned=False, **options):
    start, middle, end = snapshots_of(wander(rng, epsilon, same, **options), binned)
    return epsilon, [start, end], sb.Brownian(1.0), sb.Holdout(0.5, middle)


def spreading(rng, epsilon, same, binned=False, **options):
    return (
        epsilon,
        snapshots_of(wander(rng, epsilon, same, **options)[::2], binned),
        sb.Brownian(1.0),
        sb.NoDrift(),
    )


def particles(rng, step, turnover=0.0):
    """In a box, one to a unit of area."""
    side = PARTICLES**0.5
    start = rng.uniform(0, side, (PARTICLES, 2))
    end = start + step * rng.normal(size=start.shape)
    end = np.where(rng.uniform(size=(PARTICLES, 1)) < turnover, rng.uniform(0, side, end.shape), end)
    reference = sb.BirthDeath(sb.Brownian(1.0), 0.1, 0.1) if turnover else sb.Brownian(1.0)
    return step**2, [sb.Cloud(start), sb.Cloud(end)], reference, sb.NoDrift()


case = functools.partial
BINNED = {"binned": True, "dimension": 1, "size": 5000}
ROWS = {
    "`Flows`: Poisson": flows,
    "`Flows`: each cell off by a factor of about 1.6": case(flows, scatter=0.5),
    "`Flows`: the same, a fifth of the cells unknown": case(flows, scatter=0.5, unknown=0.2),
    "`Flows`: movers alone": case(flows, stayers=False),
    "`Flows`: movers alone, off by 1.6": case(flows, scatter=0.5, stayers=False),
    "`Holdout`: the same individuals, ε = 0.003": case(holdout, epsilon=0.003, same=True),
    "`Holdout`: the same individuals, ε = 0.1": case(holdout, epsilon=0.1, same=True),
    "`Holdout`: independent samples, ε = 0.1": case(holdout, epsilon=0.1, same=False),
    "`Holdout`: independent samples, ε = 3": case(holdout, epsilon=3.0, same=False),
    "`Holdout`: independent samples, 1-D": case(holdout, epsilon=0.1, same=False, dimension=1),
    "`Holdout`: independent samples, 10-D": case(holdout, epsilon=0.1, same=False, dimension=10),
    "`Holdout`: independent histograms, ε = 0.3": case(holdout, epsilon=0.3, same=False, **BINNED),
    "`Holdout`: independent histograms, ε = 3": case(holdout, epsilon=3.0, same=False, **BINNED),
    "`NoDrift`: particles, steps of 0.1 spacings": case(particles, step=0.1),
    "`NoDrift`: particles, 0.3": case(particles, step=0.3),
    "`NoDrift`: particles, 0.5": case(particles, step=0.5),
    "`NoDrift`: particles, 1": case(particles, step=1.0),
    "`NoDrift`: particles, 0.2, a tenth replaced": case(particles, step=0.2, turnover=0.1),
    "`NoDrift`: independent samples, ε = 0.1": case(spreading, epsilon=0.1, same=False),
    "`NoDrift`: independent samples, ε = 3": case(spreading, epsilon=3.0, same=False),
    "`NoDrift`: independent samples, 1-D": case(spreading, epsilon=0.1, same=False, dimension=1),
    "`NoDrift`: independent samples, 10-D": case(spreading, epsilon=0.1, same=False, dimension=10),
    "`NoDrift`: histograms of the same individuals": case(spreading, epsilon=1.0, same=True, **BINNED),
    "`NoDrift`: independent histograms": case(spreading, epsilon=0.3, same=False, **BINNED),
    "`NoDrift`: censuses": censuses,
    "`NoDrift`: censuses, each move off by 1.6": case(censuses, scatter=0.5),
    "`NoDrift`: censuses, with births and deaths of 2%": case(censuses, growth=0.02),
}


def row(name, seeds=SEEDS):
    ratios, errors = [], []
    for seed in range(seeds):
        truth, *arguments = ROWS[name](np.random.default_rng(seed))
        found = sb.fit(*arguments, throw=False)
        if found.identified:
            estimate, error = (float(np.ravel(each)[0]) for each in (found.reference.learned(), found.stderr))
            ratios.append(estimate / truth)
            errors.append(error / truth)
    missed = np.sum(~(np.abs(np.array(ratios) - 1) <= 1.96 * np.array(errors)))
    typical = [f"{np.median(each):.3g}" if ratios else "" for each in (ratios, errors)]
    return [name, str(len(ratios)), str(missed), *typical]


def main():
    rows = []
    for name in ROWS:
        if all(word in name for word in sys.argv[1:]):
            rows.append(row(name))
            print(*rows[-1], sep="\t", flush=True)
    if len(rows) == len(ROWS):
        header = [
            "Evidence and data",
            "Identified",
            "And missed",
            "Median estimate / truth",
            "Median stderr / truth",
        ]
        publish("coverage", table(header, rows))


if __name__ == "__main__":
    main()
