"""One large bridge, shared by rows among several processes. Start one on each host:

python many_hosts.py FIRST_HOST:PORT COUNT RANK
"""

import json
import sys

import jax
import numpy as np

import sbridge_jax as sb


def main(address, count, rank):
    # Without the last two options JAX probes for a cluster, and listens on every interface.
    jax.distributed.initialize(
        address, count, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    mine = np.float32(np.random.default_rng(rank).uniform(size=(8400 // count, 2)))
    x = jax.make_array_from_process_local_data(rows, mine)
    y = x + np.float32([[1, 2]])

    def cost(x, y):
        bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(0.1), throw=False)
        return bridge.cost, bridge.converged

    gradient, converged = jax.jit(jax.grad(cost, has_aux=True))(x, y)
    assert converged
    report = {"devices": mesh.size, "slope": gradient.sum(axis=0).tolist()}

    # Outside jit a failure raises in every process, so none is left waiting for the others.
    try:
        sb.solve([sb.Cloud(x[:100]), sb.Cloud(y[:50])], sb.Brownian(0.1), max_steps=1)
    except sb.BridgeError as error:
        report["failure"] = str(error)
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
