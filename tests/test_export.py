"""Draws in ArviZ, and summaries in pandas."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from helpers import KEY, STANDARD_ERRORS
from scipy import stats

import jaxmc as mc
from jaxmc import memory
from jaxmc.examples import bioassay

pytestmark = pytest.mark.quick

TARGET = bioassay.target()


@pytest.fixture(scope="module")
def draws():
    return mc.sample(KEY, TARGET, num_draws=60)


def test_arviz_summary_loo_and_energy_plot(draws, pyplot):
    data = draws.to_arviz()
    table = az.summary(data, round_to=6)
    np.testing.assert_allclose(table["mean"].astype(float), list(draws.mean().values()), rtol=1e-4)
    assert set(data.sample_stats.data_vars) == {"acceptance_rate", "diverging", "energy", "lp"}
    np.testing.assert_array_equal(data.sample_stats["lp"], draws.stats["log_density"])
    first = jax.tree.map(lambda x: x[3, 7], draws.values)
    chance = 1 / (1 + np.exp(-first["alpha"] - first["beta"] * np.array(bioassay.DATA["log_dose"])))
    expected = stats.binom.logpmf(bioassay.DEATHS, 5, chance)
    np.testing.assert_allclose(data.log_likelihood["y"][3, 7], expected, atol=1e-4)
    theirs, ours = az.loo(data), mc.loo(TARGET, draws)
    elpd = theirs.elpd_loo if az.__version__.startswith("0.") else theirs.elpd
    assert elpd == pytest.approx(ours.elpd, abs=0.05)
    az.plot_energy(data)
    assert pyplot.gcf().axes[-1].has_data()


@pytest.mark.parametrize("method", ["importance", "grid"])
def test_weighted_draws_are_resampled_to_what_they_are_worth(method):
    prior = {"alpha": mc.dist.Normal(0, 2), "beta": mc.dist.Normal(10, 10)}
    if method == "grid":
        draws = mc.grid(TARGET)
    else:
        draws = mc.importance(KEY, TARGET, prior, num_draws=20_000)
    data = draws.to_arviz()
    alpha = data.posterior["alpha"].values
    assert abs(alpha.mean() - 0.9502) < STANDARD_ERRORS * 0.8635 * (2 / alpha.size) ** 0.5
    assert 2000 < alpha.size <= (20_000 if method == "grid" else draws.ess()["alpha"])
    assert data.posterior.attrs["jaxmc_resampled_from"] == repr(draws)
    assert data.log_likelihood["y"].shape == (*alpha.shape, 4)


def test_dimensions_come_from_plates_and_from_the_caller():
    def model(y):
        with numpyro.plate("school", 3):
            effect = numpyro.sample("effect", nd.Normal(np.zeros(2)).to_event(1))
            total = numpyro.deterministic("total", effect.sum(-1))
            numpyro.sample("score", nd.Normal(total), obs=y)
        numpyro.sample("other", nd.Normal(effect[0, 0]), obs=1.0)

    target = mc.Target.from_numpyro(model, [1.0, 2.0, 3.0])
    draws = mc.direct(KEY, target.prior, 10).drawn_from(target)
    data = draws.to_arviz(coords={"school": list("abc")})
    assert data.posterior["effect"].dims == ("chain", "draw", "school", "effect_dim_1")
    np.testing.assert_array_equal(data.posterior["total"].sel(school="b"), draws["total"][..., 1])
    expected = numpyro.infer.log_likelihood(model, draws.values, np.arange(1.0, 4), batch_ndims=2)
    for name in ("score", "other"):
        np.testing.assert_allclose(data.log_likelihood[name], expected[name], rtol=1e-5)
    named = draws.to_arviz(dims={"effect": ["school", "term"]}, coords={"term": ["fall", "spring"]})
    assert list(named.posterior["effect"].term.values) == ["fall", "spring"]
    for options, message in [
        ({"dims": {"effect": "school"}}, "its shape is"),
        ({"dims": {"efect": "school"}}, "dims names 'efect'"),
        ({"coords": {"schol": [1, 2, 3]}}, "coords names 'schol'"),
    ]:
        with pytest.raises(ValueError, match=message):
            draws.to_arviz(**options)


def test_statistics_of_parts_and_draws_from_a_file(tmp_path):
    kernel = mc.cycle(mc.nuts(TARGET, on="alpha"), mc.random_walk(TARGET, on="beta"))
    states = jax.vmap(kernel.init)({"alpha": np.zeros(3), "beta": np.ones(3)})
    mc.run(KEY, kernel, states, 5)[1].save(tmp_path / "draws")
    loaded = mc.load(tmp_path / "draws")
    names = set(loaded.to_arviz().sample_stats.data_vars)
    assert names >= {"diverging", "energy", "n_steps", "tree_depth", "alpha.lp", "beta.lp"}
    assert "log_likelihood" not in loaded.to_arviz()
    assert loaded.to_arviz(TARGET).log_likelihood["y"].shape == (3, 5, 4)


def test_log_likelihoods_that_would_not_fit_are_refused(draws, monkeypatch):
    monkeypatch.setattr(memory, "fits", lambda size: False)
    with pytest.raises(ValueError, match="log_likelihood=False"):
        draws.to_arviz()
    assert "log_likelihood" not in draws.to_arviz(log_likelihood=False)


def test_summary_as_a_data_frame(draws):
    summary = draws.summary()
    frame = summary.to_pandas()
    assert list(frame.index) == ["alpha", "beta"]
    assert frame.loc["beta"].to_dict() == summary["beta"]
    assert frame.attrs["problems"] == []
