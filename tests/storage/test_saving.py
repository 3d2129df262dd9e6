import json
import pathlib
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest

import sbridge_jax as sb
from tests.storage import cases

VERSION_1 = pathlib.Path(__file__).parent / "version_1"


@pytest.mark.parametrize("name", cases.CASES)
def test_files_of_version_1_open_and_today_s_say_the_same(name, tmp_path):
    """Never write those files again: they stand for what users have saved."""
    wanted = json.loads((VERSION_1 / "readouts.json").read_text("utf-8"))[name]
    result = cases.CASES[name]()
    sb.save(tmp_path / name, result)
    for path in VERSION_1 / f"{name}.npz", tmp_path / name:
        loaded = sb.load(path, cases.cost())
        np.testing.assert_allclose(cases.readouts(loaded), wanted, 5e-3, 1e-4)
    before, after = (getattr(each, "bridge", each) for each in (result, loaded))
    assert jax.tree.structure(before) == jax.tree.structure(after)
    pd.testing.assert_frame_equal(after.table(), before.table(), rtol=1e-3, atol=1e-4)
    np.testing.assert_array_equal(after.history, before.history)
    assert (after.steps, after.error) == (before.steps, before.error)


def test_a_new_process_reads_it(tmp_path):
    result = cases.CASES["callable"]()
    sb.save(tmp_path / "bridge", result)
    subprocess.run([sys.executable, cases.__file__, tmp_path / "bridge"], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "bridge.npy"), cases.readouts(result), 1e-4)


@pytest.mark.parametrize(
    "index",
    [
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["state", "code"]),
        pd.CategoricalIndex(["old", "young"], ["young", "old"], ordered=True),
        pd.interval_range(0, 10, 2),
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.date_range("2020-01-01", periods=2, tz="Asia/Seoul"),
        pd.Index(["세종", 3]),
    ],
)
def test_labels_of_every_kind(index, tmp_path):
    sb.save(tmp_path / "bridge", sb.solve([pd.Series([1, 2], index)] * 2, sb.Gibbs(1 - np.eye(2))))
    pd.testing.assert_index_equal(sb.load(tmp_path / "bridge").table().index, index)


def test_it_is_linear_and_plain(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 250, 2))
    sb.save(tmp_path / "bridge", sb.solve(list(map(sb.Cloud, x)), sb.Brownian(1.0)))
    assert (tmp_path / "bridge").stat().st_size < 3 * x.nbytes
    for path in VERSION_1.glob("*.npz"):
        arrays = dict(np.load(path, allow_pickle=False))
        assert b'"_' not in arrays["metadata"].tobytes() and b"._" not in arrays["metadata"].tobytes()


def test_a_failed_bridge_and_float64(tmp_path):
    with jax.enable_x64(True):
        failed = sb.solve([[0.5, 0.5], [0.1, 0.9]], sb.Gibbs(9 * (1 - np.eye(2))), max_steps=2, throw=False)
        sb.save(tmp_path / "bridge", failed)
        loaded = sb.load(tmp_path / "bridge")
        assert loaded.status == sb.Status.max_steps and loaded.cost.dtype == np.float64
        np.testing.assert_allclose(loaded.plan(), failed.plan())
        assert sb.load(VERSION_1 / "jump.npz").plan().dtype == np.float32
    with pytest.raises(ValueError, match="jax_enable_x64"):
        sb.load(tmp_path / "bridge")


def test_the_callable_is_checked():
    for function, message in [
        (None, "Pass it again"),
        (lambda p, q: p @ q, "shapes"),
        (jax.tree_util.Partial(lambda scale, p, q: abs(scale * (p - q)).sum(), np.ones(1)), "not the one"),
    ]:
        with pytest.raises(ValueError, match=message):
            sb.load(VERSION_1 / "callable.npz", function)


def test_damaged_and_newer_files(tmp_path):
    whole, path = (VERSION_1 / "jump.npz").read_bytes(), tmp_path / "bridge.npz"
    inside = zipfile.ZipFile(VERSION_1 / "jump.npz").getinfo("array1.npy").header_offset - 2
    for spoilt in (
        b"",
        b"not a bridge",
        whole[:-30],
        whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :],
    ):
        path.write_bytes(spoilt)
        with pytest.raises(ValueError, match="damaged"):
            sb.load(path)
    arrays = dict(np.load(VERSION_1 / "jump.npz"))
    for change, message in ({"version": 2}, "newer release"), ({"bridge": {"dtype": "float32"}}, "damaged"):
        text = json.dumps(json.loads(arrays["metadata"].tobytes()) | change)
        np.savez(path, **arrays | {"metadata": np.frombuffer(text.encode(), np.uint8)})
        with pytest.raises(ValueError, match=message):
            sb.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    bridge, path = sb.load(VERSION_1 / "jump.npz"), tmp_path / "bridge.npz"
    path.write_bytes(b"old")

    def fill_the_disk(file, **_):
        file.write(b"part")
        raise OSError("No space left")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        sb.save(path, bridge)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
