"""Bridge matching: learn a drift that carries noise to data, with a solve for each minibatch."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import sbridge_jax as sb

CENTRES = jnp.array([[3.0, 0.0], [-3.0, 0.0], [0.0, 3.0], [0.0, -3.0]])
EPSILON = 0.1


def data(key, num):
    which, noise = jax.random.split(key)
    return jax.random.choice(which, CENTRES, (num,)) + 0.3 * jax.random.normal(noise, (num, 2))


def drift(model, t, x):
    return model(jnp.append(x, t))


def loss(model, key):
    keys = jax.random.split(key, 3)
    minibatch = [sb.Cloud(jax.random.normal(keys[0], (128, 2))), sb.Cloud(data(keys[1], 128))]
    t, x, target = sb.solve(minibatch, sb.Brownian(EPSILON)).matching_batch(keys[2], 256)
    return ((jax.vmap(drift, (None, 0, 0))(model, t, x) - target) ** 2).mean()


def main(steps=1500):
    model = eqx.nn.MLP(3, 2, width_size=64, depth=2, activation=jax.nn.silu, key=jax.random.key(0))
    optimiser = optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    state = optimiser.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state, key):
        updates, state = optimiser.update(eqx.filter_grad(loss)(model, key), state)
        return eqx.apply_updates(model, updates), state

    for key in jax.random.split(jax.random.key(1), steps):
        model, state = step(model, state, key)
    points = jax.random.normal(jax.random.key(2), (2000, 2))
    for t, noise in zip(
        jnp.arange(50) / 50, jax.random.normal(jax.random.key(3), (50, 2000, 2)), strict=True
    ):
        points += jax.vmap(drift, (None, None, 0))(model, t, points) / 50 + (EPSILON / 50) ** 0.5 * noise
    return points


if __name__ == "__main__":
    distances = jnp.linalg.norm(main()[:, None] - CENTRES[None], axis=2).min(axis=1)
    print(f"Samples within 1 of a centre: {(distances < 1).mean():.1%}")
