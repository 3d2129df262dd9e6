"""The package's surface and its layers."""

import ast
import graphlib
import inspect
import pathlib
import subprocess
import sys

import pytest

import sbridge_jax as sb

ROOT = pathlib.Path(sb.__file__).parent
NAMES = {
    sb: """BirthDeath Bridge BridgeError Brownian Cloud Drift Fit Flows Gibbs Grid Growth Holdout Inertial
        InertialBridge Jump Known LBFGS LogLinear NoDrift OrnsteinUhlenbeck Sinkhorn SmoothedBridge Soft
        Status ThreePoint barycenter datasets divergence fit great_circle load plot resolution save
        snapshots solve""",
    sb.plot: """animation convergence densities field flows likelihood moves paths phase_portrait plan
        sankey""",
    sb.datasets: "Counties Provinces Storms atlantic_storms canadian_migration two_suburbs us_counties",
}
# A layer may import from those before it.
LAYERS = [
    "_jax",
    "_numerics",
    "_inputs",
    "_kernels",
    "_solver",
    "_references",
    "_bridge",
    "_solve",
    "_learn",
    "_storage",
    "datasets",
    "plot",
]


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_public_names_are_pinned_and_each_has_an_example(module):
    assert sorted(module.__all__) == NAMES[module].split()
    assert {name for name in vars(module) if not name.startswith("_")} <= {*module.__all__, "jaxtyping"}
    manual = (ROOT.parent / "docs" / "api.md").read_text("utf-8")
    assert not [name for name in module.__all__ if f"::: {module.__name__}.{name}" not in manual]
    values = {name: getattr(module, name) for name in module.__all__}
    assert not [name for name, v in values.items() if not inspect.ismodule(v) and ">>>" not in v.__doc__]


def imports():
    """For each module, those of the package that it imports."""
    found = {}
    for path in ROOT.glob("*/**/*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        found[parts] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert "._src" not in (node.module or ""), path
                if node.level:
                    target = parts[: -node.level] + tuple(filter(None, (node.module or "").split(".")))
                    found[parts] |= {target, *((*target, alias.name) for alias in node.names)}
    return found


def test_imports_run_one_way():
    for module, targets in imports().items():
        for target in targets:
            assert LAYERS.index(target[0]) <= LAYERS.index(module[0]), f"{module} imports {target}"
    graphlib.TopologicalSorter(imports()).prepare()


def test_importing_changes_no_setting_and_leaves_matplotlib_alone():
    code = """
import sys, jax
before = dict(jax.config.values)
import sbridge_jax
assert before.items() <= jax.config.values.items() and "matplotlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT.parent, check=True)
