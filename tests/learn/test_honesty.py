"""A fit's interval covers the truth, or the fit says that it is not identified."""

import itertools

import numpy as np
import pytest

import sbridge_jax as sb
from benchmarks import coverage
from sbridge_jax._learn.evidence.pairings import draw_pairings


def fits(draw, seeds=10, **options):
    """Each identified estimate over the truth, and its standard error likewise."""
    found = []
    for seed in range(seeds):
        truth, *arguments = draw(np.random.default_rng(seed), **options)
        fit = sb.fit(*arguments, throw=False)
        if fit.identified:
            found.append([np.ravel(each)[0] / truth for each in (fit.reference.learned(), fit.stderr)])
    ratios, errors = np.reshape(found, (-1, 2)).T
    assert np.sum(~(np.abs(ratios - 1) <= 1.96 * errors)) <= seeds / 10
    return ratios, errors


@pytest.mark.parametrize("options", [{}, {"unknown": 0.2, "stayers": False}], ids=["whole", "some movers"])
def test_overdispersed_flows(options):
    ratios, errors = fits(coverage.flows, 20, scatter=0.5, **options)
    assert len(ratios) == 20 and np.median(errors) < 2 * ratios.std()


def test_movers_alone():
    truth, _, reference, _ = coverage.flows(np.random.default_rng(0))
    _, sizes, chances = coverage.regions(np.random.default_rng(0))
    movers = np.round(sizes[:, None] * chances * (1 - np.eye(len(sizes))))
    assert sb.fit([sizes, sizes @ chances], reference, sb.Flows(movers)).reference.rate == pytest.approx(
        truth, 0.01
    )
    with pytest.raises(sb.BridgeError, match="how many stayed"):
        sb.fit([movers.sum(1), movers.sum(0)], reference, sb.Flows(movers))
    scattered = np.round(movers * np.random.default_rng(0).lognormal(0, 0.5, movers.shape))
    shares = [sizes / sizes.sum(), sizes @ chances / sizes.sum()]
    assert not sb.fit(shares, reference, sb.Flows(scattered), throw=False).identified


def test_holdout():
    assert len(fits(coverage.holdout, epsilon=0.003, same=True)[0]) == 10
    _, *arguments = coverage.holdout(np.random.default_rng(0), epsilon=0.1, same=False)
    with pytest.raises(sb.BridgeError, match="independent samples"):
        sb.fit(*arguments)
    fits(coverage.holdout, epsilon=0.1, same=False)


def test_particles_that_move_half_of_their_spacing():
    ratios, errors = fits(coverage.particles, step=0.5)
    assert len(ratios) == 10 and abs(ratios.mean() - 1) < 0.1 and errors.max() < 0.2


def test_clouds_of_other_individuals():
    assert len(fits(coverage.spreading, epsilon=0.1, same=False)[0]) == 0
    assert len(fits(coverage.spreading, epsilon=3.0, same=False)[0]) >= 8
    _, (start, end), reference, evidence = coverage.particles(np.random.default_rng(0), step=0.1)
    fewer = sb.Cloud(end.points, np.arange(coverage.PARTICLES) > 0)
    assert not sb.fit([start, fewer], reference, evidence, throw=False).identified


def test_censuses():
    assert len(fits(coverage.censuses)[0]) == 10
    assert len(fits(coverage.censuses, growth=0.05)[0]) <= 2


@pytest.mark.parametrize("closed", [True, False])
def test_pairings_are_drawn_by_their_weights(closed):
    logs = np.random.default_rng(0).normal(-2, 1, (4, 4))
    logs[-1, -1] = 0
    if closed:
        logs[:-1, -1] = logs[-1, :-1] = -1e30
    states = [s for s in itertools.product(range(4), repeat=3) if all(s.count(j) <= 1 for j in range(3))]
    weights = np.exp(
        [logs[range(3), s].sum() + sum(logs[3, j] for j in range(3) if j not in s) for s in states]
    )
    drawn = list(map(tuple, draw_pairings(logs)))
    np.testing.assert_allclose(
        [drawn.count(s) / len(drawn) for s in states], weights / weights.sum(), atol=0.04
    )
