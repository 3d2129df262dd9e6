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
