"""A batch whose members differ only in their masses holds one kernel, in the backward pass too."""

import jax
import numpy as np
import pytest

import sbridge_jax as sb

LINE = np.linspace(-5, 5, 400)
REFERENCES = {"Brownian": sb.Brownian, "Gibbs": lambda e: sb.Gibbs((LINE[:, None] - LINE) ** 2 / 2, e)}


@pytest.mark.parametrize("reference", REFERENCES.values(), ids=REFERENCES)
def test_the_batch_agrees_with_its_members_and_holds_no_plans(monkeypatch, reference):
    monkeypatch.setattr(
        "sbridge_jax._solver.driver._RETRY_TERMS", 1
    )  # the solve retries one member at a time

    def loss(a, b, epsilon):
        bridge = sb.solve([sb.Grid(a, LINE), sb.Grid(b, LINE)], reference(epsilon))
        return bridge.cost + 100 * (bridge.push(np.sin(LINE)) ** 2).sum()

    centres = np.random.default_rng(0).uniform(-2, 2, (2, 64, 1))
    a, b = np.float32(np.exp(-((LINE - centres) ** 2) / 4))
    a[:, :5] = 0

    def total(a, b, epsilon, counted):
        return jax.vmap(loss, (0, 0, None))(a, b, epsilon) @ counted

    member = jax.jit(jax.grad(loss, (0, 2)))
    members = np.eye(len(a), dtype=a.dtype)
    batch = jax.jit(jax.grad(total, (0, 2))).lower(a, b, 1.0, members[0]).compile()
    assert batch.memory_analysis().temp_size_in_bytes < len(a) * len(LINE) ** 2 * a.itemsize
    # At the smaller epsilon the members leave the range of any one matrix.
    for epsilon, index in (1.0, 0), (0.02, 63):
        by_a, by_epsilon = batch(a, b, epsilon, members[index])
        for mine, wanted in zip((by_a[index], by_epsilon), member(a[index], b[index], epsilon), strict=True):
            assert np.linalg.norm(mine - wanted) < 0.01 * np.linalg.norm(wanted)
