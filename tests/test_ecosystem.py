"""What importing does, missing extras, and inputs in the forms that other libraries give them."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, assert_mean, gaussian, output_of, python
from jax.scipy.stats import norm

import jaxmc as mc

pytestmark = pytest.mark.quick

REQUIRED = {"jaxmc", "jax", "jaxlib", "numpy", "scipy"}
IMPORT = """
import sys, jax
from jax._src import xla_bridge
settings, modules = dict(jax.config.values), set(sys.modules)
import jaxmc
print(*{name.partition(".")[0] for name in set(sys.modules) - modules})
assert not xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in settings.items())
assert "scipy.special" not in sys.modules
"""


def test_import_loads_nothing_optional_and_changes_nothing():
    loaded = set(output_of(python("-c", IMPORT)).split()) - sys.stdlib_module_names
    assert "jaxmc" in loaded
    assert {name for name in loaded if "cython" not in name and name[0] != "_"} <= REQUIRED


DRAWS = mc.Draws({"x": np.random.default_rng(0).normal(size=(4, 100))})


@pytest.mark.parametrize(
    ("module", "extra", "call"),
    [
        ("matplotlib.pyplot", "plot", lambda: mc.plot.trace(DRAWS)),
        ("arviz", "arviz", DRAWS.to_arviz),
        ("pandas", "pandas", lambda: DRAWS.summary().to_pandas()),
        ("numpyro", "numpyro", lambda: mc.Target.from_numpyro(print)),
        ("orbax.checkpoint", "checkpoint", lambda: mc.sample(KEY, gaussian(), checkpoint="unused")),
    ],
)
def test_a_missing_extra_gives_its_command(module, extra, call, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=re.escape(f'pip install "jaxmc[{extra}]"')):
        call()
    assert f"\n{extra} = [" in (Path(__file__).parent.parent / "pyproject.toml").read_text()


class Line(NamedTuple):
    level: object
    noise: object


def test_nested_parameters_a_data_frame_and_an_old_key_reach_every_output(pyplot):
    def log_prior(p, data):
        return -p["line"].noise[0] - p["line"].noise[1]["far"] ** 2 / 2

    params = {"line": Line(mc.real(), (mc.positive(), {"far": mc.real()}))}
    frame = pd.DataFrame({"y": [1, 2, 6]}, index=[9, 4, 7])
    target = mc.Target.bayes(
        log_prior, lambda p, data: norm.logpdf(data["y"], p["line"].level), params, frame
    )
    draws = mc.sample(jax.random.PRNGKey(0), target)
    assert_mean(draws, lambda p: jax.numpy.stack(jax.tree.leaves(p)), [3, 1, 0])
    names = ["line.level", "line.noise.0", "line.noise.1.far"]
    assert list(draws.summary().to_pandas().index) == names
    assert list(draws.to_arviz().posterior.data_vars) == names
    assert [ax.get_xlabel() for ax in mc.plot.density(draws, "line")] == names


def test_the_documented_blackjax_block_keeps_its_target_invariant():
    page = Path(__file__).parent.parent / "docs" / "other-libraries.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    recipe = {"jax": jax, "mc": mc}
    exec(next(block for block in blocks if "import blackjax" in block), recipe)
    draws = recipe["draws"]
    assert_mean(draws, lambda p: p["x"] ** 2, 4 / 3)
    assert_mean(draws, lambda p: p["precision"] * p["x"] ** 2, 1)
    prior_key, key = jax.random.split(KEY)
    precision = mc.dist.Gamma(4, 4).sample(prior_key, (5000,))
    exact = {
        "precision": precision,
        "x": jax.random.normal(key, (5000, 3)) / precision[:, None] ** 0.5,
    }
    check = mc.check_kernel(jax.random.key(1), recipe["blackjax_block"], exact, num_steps=4)
    assert check.passed
    assert check.moved > 0.5
