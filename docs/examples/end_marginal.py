"""Recover an unknown end marginal, by gradient descent, from the start and a snapshot in between."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sbridge_jax as sb

X = np.linspace(-5, 5, 60)
START = np.exp(-(X**2) / 0.8)
SEEN_AT = 0.7


def between(end):
    return sb.solve([sb.Grid(START, X), sb.Grid(end, X)], sb.Brownian(0.3)).marginal(SEEN_AT)


def main(steps=200):
    truth = np.exp(-((X + 1.5) ** 2) / 0.5) + 2 * np.exp(-((X - 1.5) ** 2) / 0.5)
    seen = between(truth)
    # Mirror descent: the gradient in the masses moves their logarithms, so they stay positive.
    logits, optimiser = jnp.zeros(len(X)), optax.sgd(0.5, momentum=0.8)

    @jax.jit
    def step(logits, state):
        gradient = jax.grad(lambda end: -seen @ jnp.log(between(end) + 1e-12))(jax.nn.softmax(logits))
        updates, state = optimiser.update(gradient, state)
        return logits + updates, state

    state = optimiser.init(logits)
    for _ in range(steps):
        logits, state = step(logits, state)
    return jax.nn.softmax(logits), truth / truth.sum()


if __name__ == "__main__":
    found, truth = main()
    print(f"L1 distance from the true end marginal: {np.abs(found - truth).sum():.3f}")
