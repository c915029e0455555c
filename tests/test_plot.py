"""What the plots draw, read back from their artists."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, autoregressive, gaussian, of_x
from matplotlib.text import Text
from scipy import stats

import jaxmc as mc
from jaxmc.plot import marginals

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("pyplot")]

CHAINS = autoregressive(0, 1000, 400, 0.6, (2,))
NORMAL = stats.norm.ppf([0.05, 0.25, 0.5, 0.75, 0.95])


@pytest.fixture(scope="module")
def weighted():
    """Standard normal, from proposals that are far from it."""
    proposal = mc.dist.Normal([1.5, -1.0], 2)
    return mc.importance(KEY, gaussian((0, 0)), proposal, num_draws=200_000)


@pytest.fixture(scope="module")
def grid():
    return mc.grid(gaussian((0, 0)), {"x": (-6, 6)}, 101, "simpson")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def band(ax, which=0):
    """The average of its lower and of its upper edge."""
    x, y = ax.collections[which].get_paths()[0].vertices.T
    return np.mean([(y[x == at].min(), y[x == at].max()) for at in np.unique(x)], axis=0)


def test_trace_has_the_quantiles_of_all_chains_and_names_the_odd_ones():
    x = CHAINS[..., 0].copy()
    x[17] += 3
    x[900] = 0.1
    x[5] *= 3
    ax = mc.plot.trace(x)
    assert set(legend(ax)) == {"50%, 90% of 1,000 chains", "chain 17", "chain 900", "chain 5"}
    np.testing.assert_allclose([*band(ax), *band(ax, 1)], NORMAL[[0, 4, 1, 3]], atol=0.04)
    drawn = {line.get_label(): line.get_ydata() for line in ax.lines}
    np.testing.assert_array_equal(drawn["chain 17"], x[17])
    assert legend(mc.plot.trace(x[:3])) == ["chain 0", "chain 1", "chain 2"]
    x[33, 7] = np.nan
    assert "chain 33" in legend(mc.plot.trace(x, worst=2))


def test_rank_is_even_for_chains_that_mix_even_if_they_are_discrete():
    x = CHAINS[..., 0].copy()
    x[17] += 9
    shifted = mc.plot.rank(x).lines[1]
    assert shifted.get_label() == "chain 17"
    np.testing.assert_allclose(shifted.get_ydata()[:-1], [0] * 9 + [10])
    median = mc.plot.rank(CHAINS[..., 0] > 0.5).lines[0].get_ydata()
    np.testing.assert_allclose(median, 1, atol=0.06)


def test_autocorrelation_is_that_of_the_diagnostics():
    x = CHAINS[..., 0].copy()
    x[8] = 1
    ax = mc.plot.autocorrelation(x, max_lag=5)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 0.6 ** np.arange(6), atol=0.02)
    assert ax.lines[1].get_label() == "chain 8"
    own = mc.plot.autocorrelation(x[:2], max_lag=5).lines[1].get_ydata()
    np.testing.assert_allclose(own, mc.diagnostics.autocorrelation(x[:2], 5)[1], atol=1e-5)


@pytest.mark.parametrize("most", [150_000, 10**6])
def test_densities_and_intervals_honour_weights(weighted, grid, most, monkeypatch):
    results = {"weighted": weighted, "grid": grid, "chains": {"x": CHAINS}}
    axes = mc.plot.compare(results)
    assert legend(axes[0]) == list(results)
    for line in [*axes[0].lines, *axes[1].lines, *mc.plot.density(weighted, "x[1]").lines]:
        np.testing.assert_allclose(line.get_ydata(), stats.norm.pdf(line.get_xdata()), atol=0.02)
    monkeypatch.setattr(marginals, "_ENOUGH_DRAWS", most)
    ax = mc.plot.forest(results)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x[0]", "x[1]"]
    ends = np.array([lines.get_segments() for lines in ax.collections])[..., 0].reshape(3, 2, 2, 2)
    expected = np.broadcast_to(NORMAL[[0, 4, 1, 3]].reshape(2, 1, 2), ends.shape)
    np.testing.assert_allclose(ends, expected, atol=0.04)


def test_a_fit_is_plotted_by_its_draws():
    fit = mc.laplace(of_x(lambda x: -((x - 3) ** 2) / 8, mc.real()))
    x, density = np.ravel(mc.plot.density(fit))[0].lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm(3, 2).pdf(x), atol=0.02)


def test_a_discrete_density_is_its_probabilities():
    ax = mc.plot.density(np.array([[0, 0, 0, 2]]))
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 0.75], [2, 0.25]])
    assert ax.get_ylabel() == "probability"


def test_contours_enclose_their_masses(weighted, grid):
    for draws, tolerance in ((grid, 0.02), (weighted, 0.08), ({"x": CHAINS}, 0.05)):
        lines = mc.plot.contours(draws, masses=(0.5, 0.95), color="k").collections[0]
        for path, mass in zip(lines.get_paths(), (0.95, 0.5), strict=True):
            radius = stats.chi(2).ppf(mass)
            np.testing.assert_allclose(np.hypot(*path.vertices.T), radius, rtol=tolerance)


def test_contours_of_a_grid_with_uneven_cells_and_other_axes():
    target = mc.Target(
        lambda p: -p["rate"] - (p["a"] - 3) ** 2 / 2 - p["other"] ** 2,
        {"a": mc.real(), "other": mc.real(), "rate": mc.positive()},
    )
    ax = mc.plot.contours(mc.grid(target), ["rate", "a"], masses=[0.8], color="k")
    rate, a = ax.collections[0].get_paths()[0].vertices.T
    np.testing.assert_allclose(rate + (a - 3) ** 2 / 2, stats.gamma(1.5).ppf(0.8), rtol=0.05)


def test_pair_weighs_its_cells_and_marks_divergences(weighted):
    mesh = mc.plot.pair(weighted).collections[0]
    corners, mass = mesh.get_coordinates(), mesh.get_array().filled(0) ** 4
    centres = (corners[1:, 1:] + corners[:-1, :-1]) / 2
    np.testing.assert_allclose((mass[..., None] * centres).sum((0, 1)), 0, atol=0.03)
    diverged = CHAINS[..., 0] < -3.5
    axes = mc.plot.pair(mc.Draws({"a": CHAINS, "b": -CHAINS[..., 0]}, {"diverged": diverged}))
    assert axes.shape == (3, 3)
    assert (axes[2, 1].get_xlabel(), axes[1, 0].get_ylabel()) == ("a[1]", "a[1]")
    np.testing.assert_array_equal(axes[1, 0].lines[0].get_xydata(), CHAINS[diverged])
    assert legend(axes[0, 0]) == [f"divergences: {diverged.sum()}"]


def test_weights_show_where_the_draws_and_the_weight_are(weighted):
    ax = mc.plot.weights(weighted)
    (draws, edges, _), (weight, _, _) = (patch.get_data() for patch in ax.patches)
    shares = np.exp(np.asarray(weighted.log_weights, float))
    heavy = shares * shares.size >= edges[40]
    np.testing.assert_allclose(
        [draws[40:].sum(), weight[40:].sum()], [heavy.mean(), shares[heavy].sum()], rtol=1e-3
    )
    assert f"Pareto k {weighted.report.pareto_k:.2f}" in ax.get_title()


def test_predictive_checks_honour_weights(weighted):
    replicas = weighted.predictive(KEY, lambda _, p: {"y": p["x"], "z": p["x"][0]})
    ax = mc.plot.predictive(replicas, [1, -5], name="y", statistic=jnp.max)
    assert float(ax.get_title().split("=")[-1]) == pytest.approx(
        1 - stats.norm.cdf(1) ** 2, abs=0.01
    )
    ax = mc.plot.predictive(replicas, {"z": 1.0}, name="z")
    (x, median), (_, observed) = (line.get_data() for line in ax.lines)
    assert abs(x[median.argmax()]) < 0.2
    np.testing.assert_array_equal(observed, x >= 1)


def test_names_stay_text():
    name = r"_<b>$\frac$"
    draws = mc.Draws({name: CHAINS[:20]})
    plots = [mc.plot.trace, mc.plot.rank, mc.plot.autocorrelation, mc.plot.density, mc.plot.pair]
    axes = [plot(draws) for plot in (*plots, mc.plot.contours)]
    axes += [plot({name: draws}) for plot in (mc.plot.compare, mc.plot.forest)]
    axes.append(mc.plot.predictive(draws, [0, 1]))
    for ax in axes:
        figure = np.ravel(ax)[0].figure
        figure.savefig(io.BytesIO(), dpi=20)  # As mathematics, the name would be an error.
        assert any(name in text.get_text() for text in figure.findobj(Text))
    assert legend(axes[-2]) == [name]


def test_panels_follow_names_and_given_axes(pyplot):
    draws = {"group": {"a": CHAINS[:9, :, 0], "b": CHAINS[:9]}, "many": np.tile(CHAINS[:9], 20)}
    axes = mc.plot.trace(draws)
    assert [ax.get_ylabel() for ax in axes[:4]] == [
        "group.a",
        "group.b[0]",
        "group.b[1]",
        "many[0]",
    ]
    assert axes[0].figure.get_suptitle().startswith("12 of 43 entries")
    given = pyplot.subplots(2, 2)[1]
    assert list(mc.plot.density(draws, ["group", "many[7]"], ax=given)) == list(given.flat)
    assert mc.plot.rank(draws, "group.a", ax=given[0, 0]) is given[0, 0]


def test_what_cannot_be_plotted_is_refused(weighted, pyplot):
    batch = jax.vmap(lambda key: mc.direct(key, mc.dist.Normal(0, 1), 9))(jax.random.split(KEY))
    nothing = mc.sample(KEY, of_x(lambda x: -x, mc.positive()), keep=())
    for call, message in [
        (lambda: mc.plot.trace(weighted), "unweighted Markov chains"),
        (lambda: mc.plot.weights(CHAINS), "same weight"),
        (lambda: mc.plot.density(weighted, "y"), "Nothing is called 'y'"),
        (lambda: mc.plot.density(weighted, ax=pyplot.gca()), "2 panels"),
        (lambda: mc.plot.density(batch), "one run"),
        (lambda: mc.plot.density(nothing), "No draws were kept"),
        (lambda: mc.plot.pair(weighted, "x[0]"), "two entries"),
        (lambda: mc.plot.contours(weighted, masses=[95]), "masses"),
        (lambda: mc.plot.trace(np.zeros((4, 9, 500)), "x"), "1 to 100 entries"),
        (lambda: mc.plot.predictive(weighted, [1, 2, 3]), "one replica"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
