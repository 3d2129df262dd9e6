"""Products of matrices in the log domain, against float64 term by term."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import sbridge_jax as sb
from sbridge_jax._kernels.hidden.products import log_product


@jax.jit
def with_slopes(rows, columns, mass, order):
    batch = jax.vmap(log_product, (None, None, 0, None))(rows, columns, jnp.stack([mass, 2 * mass]), order)
    return batch, jax.grad(lambda *both: log_product(both[0], columns, both[1], order).sum(), (0, 1))(
        rows, mass
    )


@pytest.mark.parametrize("spread", [1, 9, 15, 90, 400])
def test_every_entry_is_exact_at_any_span(spread, dtype):
    rng = np.random.default_rng(spread)
    rows = (spread * rng.normal(size=(150, 90)) + 50 * rng.normal(size=90)).astype(dtype)
    columns = (100 * rng.normal(size=(70, 90))).astype(dtype)
    mass = (10 ** rng.uniform(-20, 0, 90) * (np.arange(90) > 3)).astype(dtype)
    found, (in_rows, in_mass) = with_slopes(rows, columns, mass, np.int32(rng.permutation(150)))
    terms = (
        np.float64(rows)[:, None]
        + columns[None]
        + np.log(np.float64(mass), where=mass > 0, out=np.full(90, -np.inf))
    )
    rounding = 2 * np.finfo(dtype).eps * (np.abs(rows).max() + np.abs(columns).max())
    np.testing.assert_allclose(found, logsumexp(terms, axis=2) + np.log([1, 2])[:, None, None], 0, rounding)
    np.testing.assert_allclose(in_rows, softmax(terms, axis=2).sum(axis=1), 4 * rounding, 4 * rounding)
    np.testing.assert_allclose(in_mass * mass, in_rows.sum(axis=0), 1e-3, 1e-3)


def test_a_bridge_by_products_is_the_one_term_by_term(monkeypatch):
    rng = np.random.default_rng(0)
    points = [rng.normal(size=(size, 3)) for size in (40, 140, 33, 50)]

    def read():
        def loss(epsilon):
            bridge = sb.solve(list(map(sb.Cloud, points)), sb.ThreePoint(epsilon), np.arange(4))
            return bridge.cost, bridge.plan(1)

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(0.5)

    (cost, plan), slope = read()
    monkeypatch.setattr("sbridge_jax._references.inertial.three_point.FEW_TERMS", 0)
    jax.clear_caches()
    (new_cost, new_plan), new_slope = read()
    np.testing.assert_allclose([new_cost, new_slope], [cost, slope], 1e-4)
    assert 0 < np.abs(new_plan - plan).sum() < 1e-3


def test_clouds_too_wide_for_products_are_refused():
    clouds = [sb.Cloud(each) for each in np.random.default_rng(0).normal(size=(3, 200, 3))]
    assert sb.resolution(clouds, sb.ThreePoint(100.0, max_terms=1e8)) is None
    with pytest.raises(ValueError, match="Raise epsilon"):
        sb.solve(clouds, sb.ThreePoint(1e-3, max_terms=1e8))
