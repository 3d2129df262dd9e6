"""The package's surface and its layers."""

import ast
import inspect
import pathlib
import subprocess
import sys

import pytest

import sbridge_jax as sb

ROOT = pathlib.Path(sb.__file__).parent
NAMES = {
    sb: """BirthDeath Bridge BridgeError Brownian Cloud Fit Flows Gibbs Grid Holdout Inertial InertialBridge
        Jump LBFGS NoDrift OrnsteinUhlenbeck Sinkhorn Soft Status ThreePoint datasets divergence fit
        great_circle plot resolution solve""",
    sb.plot: "animation convergence densities flows likelihood moves paths phase_portrait plan",
    sb.datasets: "Counties Provinces Storms atlantic_storms canadian_migration two_suburbs us_counties",
}
# A layer may import from those before it. Modules outside any package come first.
LAYERS = ["", "_kernels", "_solver", "_references", "_bridge", "_learn", "datasets", "plot"]


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_public_names_are_pinned_and_each_has_an_example(module):
    assert sorted(module.__all__) == NAMES[module].split()
    assert {name for name in vars(module) if not name.startswith("_")} <= {*module.__all__, "jaxtyping"}
    manual = (ROOT.parent / "docs" / "api.md").read_text("utf-8")
    assert not [name for name in module.__all__ if f"::: {module.__name__}.{name}" not in manual]
    values = {name: getattr(module, name) for name in module.__all__}
    assert not [name for name, v in values.items() if not inspect.ismodule(v) and ">>>" not in v.__doc__]


def test_imports_run_one_way():
    for path in ROOT.rglob("*.py"):
        layer = "".join(path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                target = (node.module or "").split(".")[0]
                assert "._src" not in (node.module or ""), path
                if node.level and target in LAYERS and not path.name.startswith("__"):
                    assert LAYERS.index(target) <= LAYERS.index(layer), f"{path} imports {target}"


def test_importing_changes_no_setting_and_leaves_matplotlib_alone():
    code = """
import sys, jax
before = dict(jax.config.values)
import sbridge_jax
assert before.items() <= jax.config.values.items() and "matplotlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT.parent, check=True)
