"""Fixtures for the tests, and the names that docstring examples may use."""

import contextlib
import gc
import importlib.util
import inspect
import os
import pathlib

import jax
import numpy as np
import pytest

os.environ["MPLBACKEND"] = "agg"
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes millions of long-lived objects, and a traceback for each operation.
gc.set_threshold(200_000, 100, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
# The tests' problems are small, so nearly all of their time goes on generating machine code.
quick = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
quick += " --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", quick)

# Workers share a card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

STREAMING = jax.make_user_context(False)

collect_ignore = ["sbridge_jax/_kernels/gaussian/triton_kernel.py"]  # it has no examples, and needs an extra


def pytest_runtest_setup(item):
    from sbridge_jax._kernels.gaussian import fused

    if item.get_closest_marker("gpu") and not fused.serves(np.float32):
        pytest.skip("needs an NVIDIA card, and the extra `fused`")
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("set JAX_PLATFORMS=cpu")


@pytest.fixture(scope="session", autouse=True)
def _bare_kernels():
    """With no card, Triton interprets its kernels. It must not be given the type checker's wrappers."""
    if jax.default_backend() == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        import triton

        jit = triton.jit
        triton.jit = lambda function: jit(inspect.unwrap(function))


@pytest.fixture(autouse=True)
def _with_these_flags(monkeypatch):
    monkeypatch.setattr("sbridge_jax._jax.programs.QUICK", {})


@pytest.fixture(scope="session", autouse=True)
def _optimised_training():
    """These run for far longer than they compile."""
    import equinox as eqx

    from sbridge_jax._learn import drift

    options = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": False}
    for name in "_trained", "_score":
        setattr(drift, name, eqx.filter_jit(getattr(drift, name).__wrapped__, compiler_options=options))


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    import sbridge_jax

    doctest_namespace.update(sb=sbridge_jax, np=np, jax=jax, jnp=jax.numpy)


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Each compiled program maps many regions of memory, and Linux allows a process 65,530."""
    regions = pathlib.Path("/proc/self/maps")
    if regions.exists() and regions.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run in each precision, as the default one."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def streaming(monkeypatch):
    """A function that makes kernels of over 4,096 entries stream, in small blocks, until the test ends.

    With `lattice=True` they may also go through the lattice, which takes longer to compile.
    """

    from sbridge_jax._jax import hardware

    # It is part of the key of every cache of traces, so programs with other sizes are kept for other tests.
    setting = contextlib.ExitStack()

    def start(lattice=False):
        for kind in "CPU", "ACCELERATOR":
            sizes = getattr(hardware, kind)._replace(
                dense=2**12, height=16, lattice=0.0 if lattice else np.inf
            )
            monkeypatch.setattr(hardware, kind, sizes)
        monkeypatch.setattr("sbridge_jax._kernels.gaussian.strips._LISTED", 16)
        monkeypatch.setattr("sbridge_jax._kernels.gaussian.strips._BUCKETS", 64)
        monkeypatch.setattr("sbridge_jax._kernels.gaussian.strips.BLOCK", 16)
        monkeypatch.setattr("sbridge_jax._kernels.gaussian.strips._WIDTHS", 2)
        setting.enter_context(STREAMING("lattice" if lattice else "strips"))

    with setting:
        yield start


@pytest.fixture
def compilations():
    """A list to which each program that is compiled adds its name."""
    names = []

    def record(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture
def data():
    """The folder of real data, which is not part of the project."""
    folder = os.environ.get("SBRIDGE_DATA")
    if not folder or not pathlib.Path(folder).is_dir():
        pytest.skip("set SBRIDGE_DATA to the folder of validation data")
    return pathlib.Path(folder)
