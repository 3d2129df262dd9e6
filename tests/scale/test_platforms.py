"""Behaviour that must not depend on the default back end, or on other libraries' settings."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp

from sbridge_jax._jax import hardware
from sbridge_jax._jax.programs import program


def test_sizes_follow_the_arrays_and_not_the_default_back_end(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    dense = program()(lambda x: x * hardware.sizes().dense)
    one = jnp.ones(())
    assert dense(one) == hardware.ACCELERATOR.dense
    assert dense(jax.device_put(one, jax.devices("cpu")[0])) == hardware.CPU.dense
    with jax.default_device("cpu"):
        assert dense(one) == hardware.CPU.dense


def test_a_failure_raises_whatever_equinox_is_told():
    code = """
import jax, sbridge_jax as sb
jax.jit(lambda epsilon: sb.solve([sb.Cloud([0.0])] * 2, sb.Brownian(epsilon)).cost)(-1.0).block_until_ready()
"""
    environment = os.environ | {"EQX_ON_ERROR": "nan"}
    ended = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert ended.returncode and "epsilon must be positive" in ended.stderr


def test_the_persistent_cache_serves_a_second_process(tmp_path):
    """With the compiler's default flags, which the other tests replace."""
    code = """
import sys, jax, numpy as np, sbridge_jax as sb
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
x = np.linspace(-1, 1, 9)
solve = lambda epsilon: sb.solve([sb.Grid(np.ones(9), x)] * 2, sb.Brownian(epsilon))
middle = jax.jit(lambda epsilon: solve(epsilon).marginal(0.5))
assert abs(middle(0.5) - solve(0.5).marginal(0.5)).max() < 1e-5
middle(-1.0).block_until_ready()
"""
    environment = os.environ | {"XLA_FLAGS": ""}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", code, tmp_path], env=environment, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert "cache_misses" in first.stdout
    assert "cache_hits" in second.stdout and "cache_misses" not in second.stdout
    assert second.stdout.count("cache_hits") == second.stdout.count("compile_requests_use_cache")
    assert "outside the grid" in second.stderr and "epsilon must be positive" in second.stderr
