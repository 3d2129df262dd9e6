import json
import os
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import sbridge_jax as sb
from sbridge_jax._inputs.sites import Scatter
from sbridge_jax._jax.hardware import replicated
from sbridge_jax._kernels.gaussian.streamed import Streamed
from tests.oracles import action

pytestmark = pytest.mark.cpu

ROOT = pathlib.Path(__file__).parents[2]
MESHES = {
    "automatic": lambda: jax.sharding.Mesh(jax.devices(), ("devices",)),
    "explicit": lambda: jax.make_mesh((2, 2), ("hosts", "devices")),
}


def split(array, mesh):
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(mesh.axis_names)))


def loss(epsilon, x, y, throw=False):
    bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(epsilon), throw=throw)
    value = bridge.cost + len(x) * (bridge.pull(y[:, 0]) ** 2).sum()
    return jnp.where(bridge.converged, value, 0), bridge.status


def assert_same(mine, theirs):
    for one, other in zip(jax.tree.leaves(mine), jax.tree.leaves(theirs), strict=True):
        assert np.linalg.norm(np.array(one) - np.array(other)) <= 2e-4 * np.linalg.norm(other)


def test_a_batch_over_a_mesh_with_a_bad_member():
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 8, 20, 2)))
    x[5, 0, 0] = np.nan
    batch = jax.vmap(loss, (None, 0, 0))

    def measure(function, *points):
        def total(*args):
            values, statuses = function(*args)
            return values.sum(), statuses

        return jax.jit(jax.value_and_grad(total, (0, 2), has_aux=True))(0.3, *points)

    expected = measure(batch, x, y)
    assert np.flatnonzero(expected[0][1]).tolist() == [5]
    mesh = MESHES["automatic"]()
    assert_same(measure(batch, split(x, mesh), split(y, mesh)), expected)
    mesh = MESHES["explicit"]()
    members = jax.P(mesh.axis_names)
    mapped = jax.shard_map(batch, mesh=mesh, in_specs=(jax.P(), members, members), out_specs=members)
    with jax.set_mesh(mesh):
        assert_same(measure(mapped, split(x, mesh), split(y, mesh)), expected)


@pytest.mark.parametrize("dimension", [2, 5])
def test_one_problem_by_rows(streaming, dimension):
    x, y = np.float32(np.random.default_rng(1).normal(size=(2, 100, dimension)))
    function, mesh = jax.value_and_grad(loss, (0, 1), has_aux=True), MESHES["explicit"]()
    expected = jax.jit(function)(0.3, x, y)
    streaming()
    lowered = jax.jit(function).lower(0.3, split(x, mesh), y)
    assert "all_reduce" in lowered.as_text()
    assert_same(lowered.compile()(0.3, split(x, mesh), y), expected)


def test_the_lattice_pass_over_a_mesh(streaming):
    streaming(lattice=True)
    x, y = np.float32(np.random.default_rng(2).standard_t(3, size=(2, 1200, 2)))

    def total(x, y):
        kernel = Streamed.between(*(Scatter(replicated(points)) for points in (x, y)))
        return (kernel.log_apply(jnp.zeros(1200), jnp.ones(1200)) ** 2).sum()

    expected = (logsumexp(-action(x, y), axis=1) ** 2).sum()
    for mesh in MESHES.values():
        lowered = jax.jit(total).lower(split(x, mesh()), y)
        assert "all_reduce" in lowered.as_text()
        assert_same(lowered.compile()(split(x, mesh()), y), expected)


def test_two_processes():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, ROOT / "docs" / "examples" / "many_hosts.py", address, "2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    hosts = [
        subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        reports = [json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert reports[0] == reports[1] and reports[0]["devices"] == 2 and "max_steps" in reports[0]["failure"]
    # The two clouds differ by a shift, and that is the slope of the cost along it.
    np.testing.assert_allclose(reports[0]["slope"], [-1, -2], atol=2e-3)
