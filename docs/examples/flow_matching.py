"""Flow matching with bridge samples as its targets: learn a velocity that carries noise to data."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import sbridge_jax as sb

CENTRES = jnp.array([[3.0, 0.0], [-3.0, 0.0], [0.0, 3.0], [0.0, -3.0]])


def data(key, num):
    which, noise = jax.random.split(key)
    return jax.random.choice(which, CENTRES, (num,)) + 0.3 * jax.random.normal(noise, (num, 2))


def velocity(model, t, x):
    return model(jnp.append(x, t))


def loss(model, key):
    keys = jax.random.split(key, 4)
    bridge = sb.solve(
        [sb.Cloud(jax.random.normal(keys[0], (128, 2))), sb.Cloud(data(keys[1], 128))], sb.Brownian(0.1)
    )

    def at_time(key, t):
        start, here, end = bridge.sample(key, 16, jnp.array([0, t, 1])).swapaxes(0, 1)
        # The velocity of the probability flow of a Brownian path pinned at these two ends.
        target = end - start + (1 - 2 * t) / (2 * t * (1 - t)) * (here - (1 - t) * start - t * end)
        return ((jax.vmap(velocity, (None, None, 0))(model, t, here) - target) ** 2).mean()

    times = jax.random.uniform(keys[2], (16,), minval=0.01, maxval=0.99)
    return jax.vmap(at_time)(jax.random.split(keys[3], 16), times).mean()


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
    for t in (jnp.arange(50) + 0.5) / 50:
        points += jax.vmap(velocity, (None, None, 0))(model, t, points) / 50
    return points


if __name__ == "__main__":
    distances = jnp.linalg.norm(main()[:, None] - CENTRES[None], axis=2).min(axis=1)
    print(f"Samples within 1 of a centre: {(distances < 1).mean():.1%}")
