import itertools
import os
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from helpers import (
    KEY,
    assert_identical,
    assert_moments,
    gaussian,
    of_x,
    output_of,
    python,
    smallest_ess,
)
from long_run import RUNS, TARGET

import jaxmc as mc
from jaxmc.chains import checkpoint, collect, rounds
from jaxmc.chains.archive import Archive
from jaxmc.chains.progress import Progress

SCRIPT = Path(__file__).with_name("long_run.py")


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def latest_save(directory):
    return max(Archive(directory).numbers("state"), default=(0,))[0]


def press_ctrl_c(monkeypatch, label, number):
    count, update = itertools.count(1), Progress.update

    def pressing(self, steps):
        if self.label == label and next(count) == number:
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGINT)
        update(self, steps)

    monkeypatch.setattr(Progress, "update", pressing)


@pytest.fixture(autouse=True)
def _usual_ctrl_c():
    """A shell ignores it for what it starts in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_kills_in_warm_up_and_within_a_save_change_no_draw(tmp_path):
    path = tmp_path / "run"
    # Before a tree takes its name, and before the state that it replaces is removed.
    for event, number in [("os.rename", 3), ("os.rmdir", 2), ("os.rename", 14), ("os.rename", 2)]:
        process = python(SCRIPT, path, "fixed", event, number)
        process.communicate(timeout=300)
        assert process.returncode == -signal.SIGKILL
        assert latest_save(path)
    assert mc.load(path).interrupted
    assert_identical(RUNS["fixed"](checkpoint=path), RUNS["fixed"]())
    assert len(list(path.glob("state*"))) == 1
    assert not list(path.glob("*tmp*"))


def test_kills_at_any_moment_change_neither_thinning_nor_stopping(tmp_path):
    path = tmp_path / "run"
    for saves in (2, 10, 25):
        goal, process = latest_save(path) + saves, python(SCRIPT, path, "converged")
        while process.poll() is None and latest_save(path) < goal:
            time.sleep(0.02)
        process.kill()
        process.communicate()
    expected = RUNS["converged"]()
    assert expected.report.thin > 1
    assert_identical(RUNS["converged"](checkpoint=path), expected)
    assert_identical(mc.load(path), expected)


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path):
    path, expected = tmp_path / "run", RUNS["fixed"]()
    number = expected.report.num_warmup // 4 + 3
    output = output_of(python(SCRIPT, path, "fixed", "full", number, stderr=subprocess.STDOUT))
    assert "still holds the last good checkpoint" in output
    assert str(expected.mean()) in output
    assert latest_save(path) == number - 1
    assert 0 < mc.load(path).num_draws < expected.num_draws
    assert_identical(RUNS["fixed"](checkpoint=path), expected)


@pytest.mark.quick
def test_a_finished_run_is_read_back_or_extended_with_no_warm_up(tmp_path, monkeypatch):
    longer = mc.sample(KEY, TARGET, num_draws=150)
    first = mc.sample(KEY, TARGET, num_draws=100, checkpoint=tmp_path)
    monkeypatch.delattr(rounds, "finish_on_host")
    assert_identical(mc.sample(KEY, TARGET, num_draws=100, checkpoint=str(tmp_path)), first)
    assert_identical(mc.sample(KEY, TARGET, num_draws=150, checkpoint=tmp_path), longer)
    assert_identical(first.extend(num_draws=50), longer)
    assert_identical(first.extend(num_draws=20).extend(num_draws=30), longer)
    for more in (first.extend(ess=1e5), mc.sample(KEY, TARGET, ess=1e5, checkpoint=tmp_path)):
        assert smallest_ess(more) >= 1e5
        np.testing.assert_array_equal(more["x"][:, :100], first["x"])
    with pytest.raises(ValueError, match="already"):
        mc.sample(KEY, TARGET, num_draws=100, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"straight from mc\.sample"):
        first.map(lambda p: p["x"]).extend(num_draws=1)


class Keyed(NamedTuple):
    position: jax.Array
    key: jax.Array


class OwnStream:
    def init(self, position):
        return Keyed(position, jax.random.key(1))

    def __call__(self, key, state):
        kept, own = jax.random.split(state.key)
        return Keyed(jax.random.normal(key) + jax.random.normal(own), kept)


@pytest.mark.filterwarnings("ignore::jaxmc.InferenceWarning")
def test_a_users_state_is_saved_whole(tmp_path):
    run = partial(mc.sample, KEY, OwnStream(), init=0.0, num_chains=4, num_warmup=5)
    run(num_draws=20, checkpoint=tmp_path)
    assert_identical(run(num_draws=40, checkpoint=tmp_path), run(num_draws=40))


def test_a_save_writes_only_the_new_draws(tmp_path):
    tmp_path /= "a [run] 100%20 é#?"
    mc.sample(KEY, TARGET, num_draws=2000, checkpoint=tmp_path)
    before = contents(tmp_path)
    mc.sample(KEY, TARGET, num_draws=2020, checkpoint=tmp_path)
    new = sum(len(data) for path, data in contents(tmp_path).items() if before.get(path) != data)
    assert new < 0.05 * sum(map(len, before.values()))


def test_another_run_is_refused_and_changes_nothing(tmp_path):
    def normal(sd):
        return of_x(lambda x: -((x / sd) ** 2) / 2, mc.real())

    def attempt(key=KEY, target=TARGET, path=tmp_path / "run", **options):
        return mc.sample(key, target, checkpoint=path, **{"num_draws": 50} | options)

    attempt()
    attempt(target=normal(1), path=tmp_path / "other")
    before = contents(tmp_path)
    for options, cause in [
        ({"key": jax.random.key(1)}, "the key"),
        ({"target": gaussian([1, 2, 3.000001], np.diag([0.1, 1, 10]))}, "the data"),
        ({"target": mc.hmc(TARGET, num_steps=3)}, "the kernel"),
        ({"target": normal(1)}, "the parameters"),
        ({"target": normal(1.000001), "path": tmp_path / "other"}, "functions"),
        ({"num_chains": 64}, r"num_chains \(256 there\)"),
        ({"num_warmup": 160}, "num_warmup"),
        ({"thin": 2}, "thin"),
        ({"keep": "x"}, "keep"),
        ({"init": {"x": [1, 2, 3]}}, "init"),
    ]:
        with pytest.raises(ValueError, match=f"differs in .*{cause}"):
            attempt(**options)
    assert contents(tmp_path) == before


def test_after_an_upgrade_of_jax_the_densities_must_agree(tmp_path, monkeypatch):
    def attempt(log_density):
        return mc.sample(KEY, of_x(log_density, mc.real()), num_draws=50, checkpoint=tmp_path)

    first = attempt(lambda x: -(x**2) / 2)
    monkeypatch.setattr(jax, "__version__", "99")
    with pytest.raises(ValueError, match="functions"):
        attempt(lambda x: -(x**2) / 2.01)
    assert_identical(attempt(lambda x: -0.5 * x * x), first)


def test_a_path_is_claimed_before_anything_compiles(tmp_path, monkeypatch):
    monkeypatch.delattr("jaxmc.chains.launch._begin_on_target")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError):
        mc.sample(KEY, TARGET, checkpoint=tmp_path / "notes" / "run")
    with pytest.raises(ValueError, match="holds other files"):
        mc.sample(KEY, TARGET, checkpoint=tmp_path)
    assert contents(tmp_path) == {tmp_path / "notes": b"mine"}
    with pytest.raises(ValueError, match="not on a file system"):
        mc.sample(KEY, TARGET, checkpoint="store://bucket/run")
    with Archive(tmp_path / "run"), pytest.raises(ValueError, match="Another run is using"):
        mc.sample(KEY, TARGET, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="cannot stop to save"):
        jax.jit(lambda key: mc.sample(key, TARGET, num_draws=5, checkpoint=tmp_path / "run"))(KEY)


def test_missing_draws_are_an_error(tmp_path):
    for count in (50, 100):
        mc.sample(KEY, TARGET, num_draws=count, checkpoint=tmp_path)
    shutil.rmtree(next(tmp_path.glob("draws-1-*")))
    with pytest.raises(ValueError, match="draws are missing"):
        mc.load(tmp_path)


@pytest.mark.parametrize("mode", RUNS)
def test_ctrl_c_returns_the_draws_so_far(mode, monkeypatch, tmp_path):
    expected = RUNS[mode]()
    monkeypatch.setattr(collect, "_SECONDS_PER_CHUNK", 1e-4)
    press_ctrl_c(monkeypatch, "Sampling", 3)
    with pytest.warns(mc.InferenceWarning, match="interrupted after"):
        draws = RUNS[mode](checkpoint=tmp_path)
    assert draws.interrupted
    assert not expected.interrupted
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if mode == "fixed":
        np.testing.assert_array_equal(draws["x"], expected["x"][:, : draws.num_draws])
        assert_moments(draws, "x", [1, 2, 3], [0.1, 1, 10])
    assert_identical(mc.load(tmp_path), draws)
    assert_identical(draws.extend(), expected)
    assert_identical(RUNS[mode](checkpoint=tmp_path), expected)


def test_ctrl_c_in_warm_up_saves_and_stops(monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", (1e9, 1e9))
    press_ctrl_c(monkeypatch, "Warm-up", 2)
    with pytest.raises(KeyboardInterrupt):
        RUNS["fixed"](checkpoint=tmp_path)
    with pytest.raises(ValueError, match="no draws yet"):
        mc.load(tmp_path)
    assert latest_save(tmp_path) == 1
    assert_identical(RUNS["fixed"](checkpoint=tmp_path), RUNS["fixed"]())


def test_a_run_keeps_its_number_of_chains_where_the_default_differs(tmp_path):
    first = mc.sample(KEY, TARGET, num_chains=64, num_draws=20, checkpoint=tmp_path)
    assert_identical(mc.sample(KEY, TARGET, num_draws=20, checkpoint=tmp_path), first)
