import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import autoregressive

import jaxmc as mc

with warnings.catch_warnings(action="ignore"):
    import arviz

pytestmark = pytest.mark.quick

VALUES = {"a": autoregressive(0, 4, 500, 0.5), "b": 3 + 2 * autoregressive(1, 4, 500, 0, (2, 3))}
DRAWS = mc.Draws(jax.tree.map(jnp.asarray, VALUES))


def test_summaries_match_numpy():
    def expected(statistic, *arguments, **options):
        return {k: statistic(v, *arguments, axis=(0, 1), **options) for k, v in VALUES.items()}

    found = [DRAWS.mean(), DRAWS.sd(), DRAWS.quantile([0.1, 0.7]), DRAWS.interval(0.8)]
    interval = (expected(np.quantile, 0.1), expected(np.quantile, 0.9))
    wanted = [
        expected(np.mean),
        expected(np.std, ddof=1),
        expected(np.quantile, [0.1, 0.7]),
        interval,
    ]
    chex.assert_trees_all_close(found, wanted, atol=1e-5)


def test_functions_of_the_position():
    assert DRAWS.expect(lambda p: p["a"] ** 2) == pytest.approx((VALUES["a"] ** 2).mean())
    assert DRAWS.probability(lambda p: p["a"] > 1) == pytest.approx((VALUES["a"] > 1).mean())
    mapped = DRAWS.map(lambda p: {"total": p["b"].sum()})
    np.testing.assert_allclose(mapped["total"], VALUES["b"].sum((2, 3)), atol=1e-4)


def test_summaries_agree_inside_and_outside_jit():
    def everything(draws):
        return (
            draws.mean(),
            draws.sd(),
            draws.quantile(0.3),
            draws.mcse(),
            draws.ess("sd"),
            draws.rhat(),
        )

    chex.assert_trees_all_close(jax.jit(everything)(DRAWS), everything(DRAWS), rtol=1e-3)


@pytest.mark.parametrize("coefficient", [-0.9, 0, 0.5, 0.9, 0.995])
@pytest.mark.parametrize("shape", [(1, 1001), (4, 500), (300, 20), (64, 51)])
def test_diagnostics_match_arviz(shape, coefficient):
    x = autoregressive(2, *shape, coefficient)
    with jax.enable_x64(True):
        draws = mc.Draws(x)
        assert draws.ess() == pytest.approx(arviz.ess(x, method="mean"), rel=1e-6)
        squares = (x - x.mean()) ** 2
        assert draws.ess("sd") == pytest.approx(arviz.ess(squares, method="mean"), rel=1e-6)
        assert draws.mcse() == pytest.approx(arviz.mcse(x, method="mean"), rel=1e-6)
        if shape[0] > 1:
            assert draws.rhat() == pytest.approx(arviz.rhat(x, method="split"), rel=1e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1e20, 0), (1e-20, 0), (1, 1e4)])
def test_diagnostics_ignore_units(scale, shift):
    draws = mc.Draws((VALUES["a"] * scale + shift).astype(np.float32))
    assert draws.ess() == pytest.approx(float(DRAWS.ess()["a"]), rel=1e-3)
    assert draws.ess("sd") == pytest.approx(float(DRAWS.ess("sd")["a"]), rel=1e-2)
    assert draws.sd() / scale == pytest.approx(float(DRAWS.sd()["a"]), rel=1e-3)


def test_very_short_chains_have_a_plausible_ess_or_none():
    assert mc.Draws(autoregressive(0, 4096, 6, 0)).ess() == pytest.approx(4096 * 6, rel=0.1)
    assert np.isnan(mc.Draws(autoregressive(0, 4096, 3, 0)).ess())


def test_the_summary_reads_as_text_and_by_name():
    summary = DRAWS.summary()
    lines = str(summary).splitlines()
    assert lines[0].split() == ["mean", "sd", "5%", "50%", "95%", "mcse", "ess", "ess_sd", "rhat"]
    assert len({len(line) for line in lines[:8]}) == 1
    assert lines[-2:] == ["4 chains x 500 draws.", "No problems found."]
    assert summary["b[1, 2]"]["95%"] == pytest.approx(np.quantile(VALUES["b"][..., 1, 2], 0.95))


def test_a_long_summary_is_shortened_but_keeps_every_parameter():
    values = {"long": autoregressive(0, 4, 100, 0, (500,)), "z": VALUES["a"][:, :100]}
    summary = mc.Draws(values).summary()
    assert "... 492 more" in str(summary)
    assert "\nz " in str(summary)
    assert summary["long[499]"]["mean"] == pytest.approx(values["long"][..., 499].mean(), abs=1e-6)


def test_names_stay_text_in_a_notebook():
    page = mc.Draws({"<b>$x$": np.ones((2, 100))}).summary()._repr_html_()
    assert "<b>" not in page
    assert page.count("&lt;b&gt;$x$") == 3


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: DRAWS.quantile(95), ValueError, "between 0 and 1"),
        (lambda: DRAWS.interval(95), ValueError, "mass"),
        (lambda: DRAWS.ess("median"), ValueError, "method"),
        (lambda: DRAWS.probability(lambda p: p["a"]), TypeError, "booleans"),
        (lambda: jax.jit(lambda draws: draws.problems)(DRAWS), TypeError, "needs values"),
    ],
)
def test_bad_requests_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_an_entry_is_picked_by_its_name():
    x = np.arange(24.0).reshape(2, 3, 2, 2)
    np.testing.assert_array_equal(mc.Draws({"b": x})["b[1, 0]"], x[..., 1, 0])
    with pytest.raises(KeyError, match="Nothing is called"):
        mc.Draws({"b": x})["b[2, 0]"]
