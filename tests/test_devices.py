import socket
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_identical, assert_moments, output_of, python, smallest_ess

import jaxmc as mc
from jaxmc.chains.burn_in import restart

TESTS = Path(__file__).parent


@pytest.mark.parametrize(
    "which", [pytest.param("either_type", marks=pytest.mark.quick), "not either_type"]
)
def test_on_four_devices(which):
    options = "-n0", "-q", "-p", "no:cacheprovider", "-k", which
    assert "passed" in output_of(
        python("-m", "pytest", TESTS / "on_four_devices.py", *options, devices=4)
    )


def test_two_processes_reach_the_same_posterior_and_stop_together(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    hosts = [python(TESTS / "one_host.py", port, i, tmp_path, devices=2) for i in (0, 1)]
    try:
        list(map(output_of, hosts))
    finally:
        for host in hosts:
            host.kill()
    for name in ("converged", "thinned", "weighted"):
        first, second = (mc.load(tmp_path / f"{name}{i}") for i in (0, 1))
        assert_identical(first, second)
        assert_moments(first, "x", [1, 2, 3], [0.1, 1, 10])
        assert not first.problems
    converged = mc.load(tmp_path / "converged0")
    assert smallest_ess(converged) >= 30_000
    assert len(np.unique(converged["x"][:, -1], axis=0)) == 101
    assert_identical(mc.load(tmp_path / "run").values, mc.load(tmp_path / "thinned0").values)


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_restarts_do_not_depend_on_the_number_of_devices(share):
    states, rng = {"x": np.arange(48.0).reshape(2, 24)}, np.random.default_rng(0)
    on = jax.jit(restart, static_argnums=3)
    for _ in range(20):
        fit = (rng.random(24) < share) | (np.arange(24) == rng.integers(24))
        lost = ~fit & (rng.random(24) < 0.7)
        donors = [next((i - j) % 24 for j in range(24) if fit[i - j]) for i in range(24)]
        expected = states["x"][:, np.where(lost, donors, np.arange(24))]
        for devices in (1, 4, 5, 24):
            np.testing.assert_array_equal(on(states, lost, fit, devices)["x"], expected)
