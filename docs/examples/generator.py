"""Train an Equinox generator through the divergence, on ragged minibatches padded with zero mass."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sbridge_jax as sb

BATCH, LONGEST = 2, 256


def ring(rng):
    """A batch of samples of different sizes from a ring of radius 2, and the masses that mark the padding."""
    angles = rng.uniform(0, 2 * np.pi, (BATCH, LONGEST))
    masses = np.arange(LONGEST) < rng.integers(128, LONGEST + 1, (BATCH, 1))
    return 2 * np.stack([np.cos(angles), np.sin(angles)], axis=-1) * masses[..., None], masses


def loss(model, noise, points, masses):
    def one(noise, points, mass):
        return sb.divergence(sb.Cloud(jax.vmap(model)(noise)), sb.Cloud(points, mass), sb.Brownian(0.1))

    return jax.vmap(one)(noise, points, masses).mean()


def main(steps=300):
    rng = np.random.default_rng(0)
    model = eqx.nn.MLP(2, 2, width_size=64, depth=2, key=jax.random.key(0))
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    state = optimiser.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state, *batch):
        updates, state = optimiser.update(eqx.filter_grad(loss)(model, *batch), state)
        return eqx.apply_updates(model, updates), state

    for _ in range(steps):
        model, state = step(model, state, rng.normal(size=(BATCH, LONGEST, 2)), *ring(rng))
    return jax.vmap(model)(jnp.asarray(rng.normal(size=(2000, 2))))


if __name__ == "__main__":
    radii = np.linalg.norm(main(), axis=1)
    print(f"Generated radius {radii.mean():.2f} ± {radii.std():.2f}; the data's is 2.")
