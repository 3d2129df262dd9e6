"""Learn a neural cost from observed flows, and predict the flows between other places from their margins."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import sbridge_jax as sb


class NeuralCost(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, x, y):
        return self.network(y - x)


def true_cost(x, y):
    """Nearly a distance, with north-south travel twice as dear as east-west."""
    return 3 * jnp.sqrt(0.05 + (y - x) ** 2 @ jnp.array([1.0, 4.0]))


def country(rng):
    places = rng.uniform(-1, 1, (30, 2))
    snapshots = [sb.Cloud(places, rng.uniform(1, 3, 30)) for _ in range(2)]
    return snapshots, np.asarray(sb.solve(snapshots, sb.Gibbs(true_cost)).plan(), float)


def main():
    rng = np.random.default_rng(0)
    snapshots, plan = country(rng)
    counts = rng.poisson(1e5 * plan)
    network = eqx.nn.MLP(2, "scalar", width_size=16, depth=2, activation=jnp.tanh, key=jax.random.key(0))
    # Epsilon stays at 1, since the network can scale itself.
    fit = sb.fit(
        snapshots, sb.Gibbs(NeuralCost(network)), sb.Flows(counts), where=lambda reference: reference.cost
    )
    snapshots, plan = country(rng)
    return sb.solve(snapshots, fit.reference).plan(), plan


if __name__ == "__main__":
    predicted, truth = main()
    print(f"Share of another country's flows predicted: {np.minimum(predicted, truth).sum():.1%}")
