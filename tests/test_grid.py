"""`mc.grid`: closed forms, orders of convergence, large grids, and what it reports."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_average, gaussian, of_x
from jax.scipy.stats import cauchy, norm
from scipy import special, stats

import jaxmc as mc
from jaxmc.examples import bioassay

WIDE = {"alpha": (-5, 10), "beta": (-10, 80)}
FLAT = bioassay.target(flat=True)


def normal_pair(weights=(0.3, 0.7), means=(0, 20), sds=(1, 1)):
    data = {
        "weights": np.array(weights),
        "means": np.array(means, float),
        "sds": np.array(sds, float),
    }
    return mc.Target(_normal_pair, {"x": mc.real()}, data)


def _normal_pair(p, data):
    return jax.nn.logsumexp(norm.logpdf(p["x"], data["means"], data["sds"]), b=data["weights"])


def problems_of(*arguments, **options):
    with pytest.warns(mc.InferenceWarning):
        return " ".join(mc.grid(*arguments, **options).problems)


@pytest.mark.parametrize(("rule", "order"), [("midpoint", 2), ("trapezoid", 2), ("simpson", 4)])
def test_each_rule_converges_at_its_order_and_knows_its_error(rule, order, x64):
    target, errors = of_x(lambda x: x, mc.interval(0, 2)), []
    for cells in (16, 64):
        draws = mc.grid(target, {"x": (0, 2)}, cells + (rule != "midpoint"), rule)
        errors.append(abs(draws.log_evidence - math.log(math.e**2 - 1)))
        assert errors[-1] < draws.log_evidence_error < 50 * errors[-1]
        assert abs(draws.mean()["x"] - 1 / math.tanh(1)) < draws.mcse()["x"]
    assert math.log(errors[0] / errors[1], 4) == pytest.approx(order, abs=0.02)


@pytest.mark.parametrize("points", [6, 700])
def test_gauss_legendre_is_exact_up_to_twice_its_points(points, x64):
    target = of_x(lambda x: jnp.log(1 + x**11), mc.interval(0, 1))
    draws = mc.grid(target, {"x": (0, 1)}, points, "gauss-legendre")
    assert draws.log_evidence == pytest.approx(math.log(13 / 12), abs=1e-13)


@pytest.mark.parametrize(
    ("pair", "mean", "sd"),
    [
        (((0.3, 0.7), (0, 20), (1, 1)), 14, 85**0.5),
        (((0.5, 0.5), (1e4, 1e4), (0.1, 0.1)), 1e4, 0.1),
        (((0.5, 0.5), (0, 0), (1e-6, 1e-6)), 0, 1e-6),
        (((0.5, 0.5), (-1e9, -1e9), (1e8, 1e8)), -1e9, 1e8),
        (((0.5, 0.5), (0, 0), (1, 100)), 0, 5000.5**0.5),
    ],
)
def test_finds_the_mass_at_any_place_and_scale(pair, mean, sd):
    draws = mc.grid(normal_pair(*pair))
    assert abs(draws.log_evidence) < draws.log_evidence_error < 1e-3
    assert abs(draws.mean()["x"] - mean) < draws.mcse()["x"] < 0.02 * sd
    assert draws.sd()["x"] == pytest.approx(sd, rel=1e-3)


def test_marginals_quantiles_and_resampling_on_bounded_supports():
    """A skewed tail, a reversed half line, and a discrete sum."""

    def log_density(p):
        return (
            -5.5 * jnp.log(p["s"]) - 3 / p["s"] + 2 * jnp.log(1 - p["t"]) + p["t"] + jnp.log(p["k"])
        )

    params = {"s": mc.positive(), "t": mc.interval(-np.inf, 1), "k": mc.discrete(range(1, 8))}
    draws = mc.grid(mc.Target(log_density, params))
    s, minus_t = stats.invgamma(4.5, scale=3), stats.gamma(3, -1)
    evidence = special.gammaln(4.5) - 4.5 * math.log(3) + math.log(2 * math.e * 28)
    assert draws.log_evidence == pytest.approx(evidence, abs=1e-5)
    assert draws.mean() == pytest.approx({"s": s.mean(), "t": -2, "k": 5}, abs=1e-4)
    assert draws.sd() == pytest.approx({"s": s.std(), "t": 3**0.5, "k": 3**0.5}, rel=1e-4)
    levels = np.array([0.01, 0.3, 0.95])
    quantiles = draws.quantile(levels)
    np.testing.assert_allclose(s.cdf(quantiles["s"]), levels, atol=5e-4)
    np.testing.assert_allclose(minus_t.sf(-quantiles["t"]), levels, atol=5e-4)
    assert quantiles["k"].tolist() == [1, 4, 7]
    x, density = draws.density("t")
    assert (np.diff(x) >= 0).all()
    np.testing.assert_allclose(density, minus_t.pdf(-x), atol=1e-5)
    np.testing.assert_allclose(draws.density("k"), [range(1, 8), np.arange(1, 8) / 28], rtol=1e-4)

    inverse = draws.map(lambda p: 3 / p["s"])
    assert abs(inverse.mean() - 4.5) < inverse.mcse() < 1e-3
    np.testing.assert_allclose(stats.gamma(4.5).cdf(inverse.quantile(levels)), levels, atol=2e-3)
    above = draws.map(lambda p: p["s"] > jnp.linspace(0.5, 1.5, 50))
    missed = abs(above.mean() - s.sf(np.linspace(0.5, 1.5, 50)))
    assert (missed < above.mcse() + 5e-4).all()
    assert missed.max() < 0.02
    sample = draws.resample(KEY, 20_000)
    assert len(np.unique(sample["s"])) > 19_000
    assert sample["k"].dtype.kind == "i"
    assert stats.kstest(sample["s"][0], s.cdf).pvalue > 1e-4
    assert stats.kstest(inverse.resample(KEY, 20_000).values[0], stats.gamma(4.5).cdf).pvalue > 1e-4
    assert list(draws.summary().columns) == ["mean", "sd", "5%", "50%", "95%", "error"]
    for meaningless in (draws.ess, draws.rhat):
        with pytest.raises(ValueError, match=r"effective sample size|Markov chains"):
            meaningless()


def test_a_simplex_keeps_its_jacobian():
    alpha = np.array([2.0, 3, 5])
    draws = mc.grid(of_x(lambda x: (alpha - 1) * jnp.log(x), mc.simplex(3)))
    evidence = special.gammaln(alpha).sum() - special.gammaln(10)
    assert draws.log_evidence == pytest.approx(evidence, abs=1e-5)
    np.testing.assert_allclose(draws.mean()["x"], alpha / 10, atol=1e-5)
    median = stats.beta(alpha, 10 - alpha).median()
    np.testing.assert_allclose(draws.quantile(0.5)["x"], median, atol=1e-3)


@pytest.mark.quick
def test_a_large_grid_holds_a_sample_and_summarizes_every_point():
    factor = np.array([[1, 0, 0], [0.8, 0.6, 0], [0, 1, 2]])
    draws = mc.grid(gaussian([1, 2, 3], factor), {"x": ([-6, -5, -12], [8, 9, 18])}, 190)
    assert draws.num_draws < 190**3 / 10
    assert draws.log_evidence == pytest.approx(math.log(1.2 * (2 * math.pi) ** 1.5), abs=1e-5)
    np.testing.assert_allclose(draws.mean()["x"], [1, 2, 3], atol=1e-5)
    centred = lambda p: jnp.outer(p["x"] - draws.mean()["x"], p["x"] - draws.mean()["x"])  # noqa: E731
    np.testing.assert_allclose(draws.expect(centred), factor @ factor.T, atol=1e-4)
    sample = draws.resample(KEY, 5000)
    assert_average(jax.vmap(centred)({"x": sample["x"][0]}), factor @ factor.T)


def test_memory_does_not_grow_with_the_points():
    def needed(points):
        program = jax.jit(lambda t: mc.grid(t, {"x": (-6, 6)}, points)).lower(gaussian()).compile()
        memory = program.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    assert needed(1000) < 100e6


def test_a_hopeless_grid_is_refused_at_once():
    target = of_x(norm.logpdf, mc.real(10))
    with pytest.raises(ValueError, match=r"9.77e\+16 points and take about \S+ years.*mc.sample"):
        mc.grid(target, points=50)
    with pytest.raises(ValueError, match=r"1e\+12041 points"):
        mc.grid(of_x(norm.logpdf, mc.real(10_000)))


@pytest.mark.quick
def test_a_cut_tail_is_named_and_counted_in_the_errors():
    with pytest.warns(mc.InferenceWarning, match="upper edge of beta, at 20") as caught:
        draws = mc.grid(FLAT, WIDE | {"beta": (-10, 20)}, 100)
    assert len(draws.problems) == len(caught) == 1
    assert 1 < 11.636 - draws.mean()["beta"] < draws.mcse()["beta"]
    assert 0.05 < 1.1832 - draws.log_evidence < draws.log_evidence_error
    assert mc.grid(FLAT, WIDE, 100).problems == []
    assert "falls between points" in problems_of(FLAT, WIDE | {"beta": (-900, 900)}, 100)
    with pytest.raises(mc.InferenceError, match="zero or NaN at all 10,000 points"):
        mc.grid(of_x(jnp.log, mc.real(2)), {"x": (-2, -1)}, 100)


def test_reports_what_it_cannot_integrate():
    ridge = gaussian([0, 0], [[1, 0], [1, 0.01]])
    assert "A coarser grid differs" in problems_of(ridge, {"x": (-6, 6)}, 64)
    bounds = {"x": (-6, 6)}
    assert "NaN" in problems_of(of_x(lambda x: 0 * jnp.sqrt(x) - x**2, mc.real()), bounds, 2**17)
    traced = jax.jit(lambda: mc.grid(of_x(lambda x: -(x**2) / 2 - 1e8, mc.real()), bounds))()
    assert "float32 rounds it" in " ".join(traced.problems)
    assert "improper" in problems_of(of_x(jax.nn.log_sigmoid, mc.real()))
    with pytest.warns(mc.InferenceWarning, match="variance may be infinite"):
        heavy = mc.grid(of_x(cauchy.logpdf, mc.real()))
    assert heavy.quantile(0.95)["x"] == pytest.approx(stats.cauchy.ppf(0.95), rel=1e-3)


def test_a_wall_and_a_density_with_no_gradient():
    def log_density(x):
        x = jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] * 1), (0, x))[1]
        return jnp.where(x > 5.5, norm.logpdf(x), -jnp.inf)

    draws = mc.grid(of_x(log_density, mc.real()))
    assert draws.mean()["x"] == pytest.approx(5.6714, abs=5e-4)
    assert draws.log_evidence == pytest.approx(stats.norm.logsf(5.5), abs=3e-3)


def test_under_vmap_each_run_keeps_its_answer_and_its_problems():
    def solve(mean):
        target = mc.Target(lambda p, mean: norm.logpdf(p["x"], mean), {"x": mc.real()}, mean)
        return mc.grid(target, {"x": (-7, 9)}, 400)

    draws = jax.vmap(solve)(jnp.array([0.0, 1, 8]))
    np.testing.assert_allclose(draws.mean()["x"][:2], [0, 1], atol=1e-5)
    np.testing.assert_allclose(draws.quantile([0.5])["x"][:2], [[0], [1]], atol=1e-4)
    np.testing.assert_allclose(draws.expect(lambda p: p["x"] ** 2)[:2], [1, 2], atol=1e-4)
    assert draws.resample(KEY, 50)["x"].shape == (3, 1, 50)
    assert [problem[:24] for problem in draws.problems] == ["Run 2: The grid cuts off"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": {"gamma": (0, 1)}}, "structure of params"),
        ({"bounds": {"beta": (1, 0)}}, "beta need low < high"),
        ({"bounds": {"beta": (0, 1, 2)}}, r"must be \(low, high\)"),
        ({"bounds": {"beta": (0, np.inf)}}, "bounds of beta"),
        ({"bounds": {"beta": ([0, 1], 2)}}, "do not fit"),
        ({"points": 1}, "at least 4"),
        ({"points": 2.5}, "integer"),
        ({"points": {"alpha": 10**8}}, "An axis takes up to"),
        ({"rule": "romberg"}, "one of"),
        ({"target": len}, "mc.Target"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.grid(**{"target": FLAT} | arguments)
