import dataclasses
import json
import pickle
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_identical, assert_moments
from stored_results import GAMMA, PROPOSAL, RESULTS, figures, resumable

import jaxmc as mc
from jaxmc import encoding
from jaxmc.integrate.quadrature import grid


class Pair(NamedTuple):
    left: jax.Array
    right: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    content: jax.Array
    label: str = dataclasses.field(metadata={"static": True})


@pytest.fixture
def again(tmp_path, monkeypatch):
    def saved_and_loaded(draws):
        with monkeypatch.context() as patch:
            for name in ("dump", "dumps", "load", "loads"):
                patch.delattr(pickle, name)
            draws.save(tmp_path / "draws")
            assert [path.name for path in tmp_path.iterdir()] == ["draws"]
            return mc.load(str(tmp_path / "draws"))

    return saved_and_loaded


@pytest.mark.filterwarnings("ignore::jaxmc.InferenceWarning")
@pytest.mark.parametrize("name", RESULTS)
def test_every_kind_of_result_comes_back_whole(name, again):
    draws = RESULTS[name]()
    loaded = again(again(draws))
    assert_identical((loaded.values, loaded.stats), (draws.values, draws.stats))
    assert_identical(loaded.weighting, draws.weighting)
    assert str(loaded.summary()) == str(draws.summary())
    if name not in ("grid", "mixed_grid", "resampled"):  # A file leaves out a grid's target.
        assert_identical(loaded, draws)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore::jaxmc.InferenceWarning")
def test_files_of_version_1_open_and_its_checkpoint_resumes(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version-1.zip", tmp_path)
    for name, expected in json.loads((tmp_path / "figures.json").read_text()).items():
        found = figures(mc.load(tmp_path / name))
        assert found["names"] == expected["names"]
        np.testing.assert_allclose(found["sums"], expected["sums"], rtol=1e-5)
        for heading, column in expected["columns"].items():
            if name == "mixed_grid" and "%" in heading:
                continue  # A simplex's quantiles take random numbers, which JAX's versions change.
            np.testing.assert_allclose(found["columns"][heading], column, 1e-3, 1e-6, err_msg=name)
    stored = mc.load(tmp_path / "checkpoint")
    resumed = resumable(tmp_path / "checkpoint", 1000)
    np.testing.assert_array_equal(resumed["x"][:, :40], stored["x"])
    assert_moments(resumed, "x", 1.5, 0.75**0.5)
    assert not resumed.problems


@pytest.mark.parametrize("held", [2**22, 100])
def test_a_loaded_grid_still_answers_new_questions(held, again, monkeypatch):
    monkeypatch.setattr(grid, "_MOST_HELD", held)
    draws = mc.grid(GAMMA, points=500 + held % 7)
    loaded = again(draws)
    assert loaded.log_evidence == draws.log_evidence
    assert_identical(loaded.density("x"), draws.density("x"))
    assert_identical(loaded.resample(KEY, 10).values, draws.resample(KEY, 10).values)
    assert_moments(loaded, "x", 1.5, 0.75**0.5)
    assert loaded.map(lambda p: p["x"]).mcse() < 0.01

    squares = draws.map(lambda p: p["x"] ** 2)
    loaded = again(squares)
    assert str(loaded.summary()) == str(squares.summary())
    assert_moments(loaded.resample(KEY, 10_000).map(lambda x: {"x": x**0.5}), "x", 1.5, 0.75**0.5)
    np.testing.assert_allclose(loaded.map(jnp.sqrt).quantile(0.5), draws.quantile(0.5)["x"], 0.01)


def test_users_own_containers_names_and_types(again):
    x = jax.random.normal(KEY, (2, 50))
    values = OrderedDict(
        z=Pair(x, x > 0), a=[Box(x.astype(jnp.bfloat16), "ü"), None, (x[..., :0],)]
    )
    values['../é/"$\n'] = {3: x.astype(jnp.int8)}
    draws = mc.Draws(values, {"keys": jax.random.split(KEY, (2, 50))})
    loaded = again(draws)
    assert_identical(loaded.values, values)
    assert (loaded.stats["keys"] == draws.stats["keys"]).all()


def test_a_class_that_the_reader_lacks_becomes_a_named_tuple(again):
    class Local(NamedTuple):
        x: jax.Array

    np.testing.assert_array_equal(again(mc.Draws(Local(jnp.ones((1, 2)))))["x"], [[1, 1]])


def test_batches_of_runs_and_float64_keep_their_shape_and_precision(again, tmp_path):
    with jax.enable_x64(True):
        keys = jax.random.split(KEY, 3)
        draws = jax.vmap(lambda key: mc.importance(key, GAMMA, PROPOSAL, num_draws=500))(keys)
        assert_identical(again(draws), draws)
        mean = np.asarray(draws.mean()["x"])
    loaded = mc.load(tmp_path / "draws")
    assert_identical(loaded, draws)
    np.testing.assert_allclose(loaded.mean()["x"], mean, rtol=1e-5)


def test_a_failed_save_leaves_the_old_file(again, tmp_path, monkeypatch):
    draws = again(RESULTS["direct"]())

    def full(file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        with pytest.raises(OSError, match=r"No space left.*draws"):
            draws.resample(KEY, 5).save(tmp_path / "draws")
    assert len(list(tmp_path.iterdir())) == 1
    assert_identical(mc.load(tmp_path / "draws"), draws)


def test_other_damaged_and_newer_files_are_refused(tmp_path, monkeypatch):
    draws, path = RESULTS["direct"](), tmp_path / "draws"
    draws.save(path)
    whole = path.read_bytes()
    at = whole.index(np.asarray(draws["x"]).tobytes())
    np.savez(tmp_path / "other.npz", x=np.ones(3))
    changed = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    for content in (b"", b"text", whole[:-50], changed, (tmp_path / "other.npz").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, or was not written by"):
            mc.load(path)
    with pytest.raises(ValueError, match="not an ordinary file"):
        draws.save(tmp_path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        mc.load(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "FORMAT_VERSION", encoding.FORMAT_VERSION + 1)
        draws.save(path)
    with pytest.raises(ValueError, match="Upgrade jaxmc"):
        mc.load(path)
