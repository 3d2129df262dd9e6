"""A solver's error, computed in float64 from its own output. It shares no code with the library."""

import numpy as np


def marginal_error(workload, output):
    """The largest L1 error in a marginal of any member's plan."""
    import jax
    import jax.numpy as jnp

    def between_points(x, y, log_u, log_v):
        rows = jnp.column_stack([x / workload.epsilon, log_u - (x**2).sum(1) / (2 * workload.epsilon)])
        rows = jnp.pad(rows, ((0, -len(x) % 64), (0, 0)))
        rows = rows.at[len(x) :, -1].set(-jnp.inf).reshape(-1, 64, rows.shape[1])
        columns = log_v - (y**2).sum(1) / (2 * workload.epsilon)

        def add(total, tile):
            plan = jnp.exp(tile[:, :-1] @ y.T + tile[:, -1:] + columns[None])
            return total + plan.sum(0), plan.sum(1)

        arrivals, departures = jax.lax.scan(add, jnp.zeros(len(y)), rows)
        return departures.ravel()[: len(x)], arrivals

    def over_grid(values):
        values = values.reshape([len(axis) for axis in workload.axes])
        for axis in map(jnp.float64, workload.axes):
            log_kernel = -((axis[:, None] - axis[None]) ** 2) / (2 * workload.epsilon)
            lines = values.reshape(len(axis), -1)
            lines = jax.lax.map(
                lambda row, lines=lines: jax.nn.logsumexp(lines + row[:, None], 0), log_kernel
            )
            values = jnp.moveaxis(lines.reshape(values.shape), 0, -1)
        return values.ravel()

    def one(member):
        a, b, points, parts = jax.tree.map(jnp.float64, member)
        if workload.axes:
            log_u, log_v = (part.ravel() for part in parts)
            rows, columns = jnp.exp(log_u + over_grid(log_v)), jnp.exp(log_v + over_grid(log_u))
        else:
            rows, columns = between_points(*points, *parts)
        return jnp.maximum(jnp.abs(rows - a.ravel()).sum(), jnp.abs(columns - b.ravel()).sum())

    points = () if workload.axes else (workload.x, workload.y)
    problem = workload.a, workload.b, points, [np.asarray(part) for part in output]
    with jax.enable_x64(True):
        errors = jax.lax.map(one, problem, batch_size=64) if workload.batched else jax.jit(one)(problem)
        return float(np.max(np.asarray(errors)))
