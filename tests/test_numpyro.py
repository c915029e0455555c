"""NumPyro models as targets, against NumPyro's own densities and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pandas as pd
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_average, assert_identical, assert_mean
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density, potential_energy
from scipy import stats

import jaxmc as mc
from jaxmc import memory

COUNTS = np.array([3, 1, 4, 6])
SHAPE, RATE = 2 + COUNTS.sum(), 1 + len(COUNTS)
LOG_EVIDENCE = mc.conjugate.gamma_poisson(mc.dist.Gamma(2, 1), COUNTS).log_evidence


def poisson(counts, shape=2.0):
    rate = numpyro.sample("rate", nd.Gamma(shape, 1.0))
    numpyro.deterministic("wait", 1 / rate)
    with numpyro.plate("day", len(counts)):
        numpyro.sample("counts", nd.Poisson(rate), obs=counts)


@pytest.fixture(scope="module")
def target():
    return mc.Target.from_numpyro(poisson, COUNTS)


@pytest.fixture(scope="module")
def draws(target):
    return mc.sample(KEY, target)


def assert_gamma(draws, shape=SHAPE):
    assert_mean(draws, lambda p: p["rate"], shape / RATE)
    assert_mean(draws, lambda p: p["wait"], RATE / (shape - 1))


METHODS = {
    "rejection": lambda t: mc.rejection(KEY, t, t.prior, num_draws=4000),
    "importance": lambda t: mc.importance(KEY, t, nd.LogNormal(1.0, 0.5), num_draws=4000),
    "smc": lambda t: mc.smc(KEY, t, {"rate": nd.Gamma(2.0, 1.0)}, num_particles=4096),
    "grid": mc.grid,
}


@pytest.mark.quick
@pytest.mark.parametrize("method", METHODS)
def test_methods_give_the_posterior_the_evidence_and_the_deterministic_sites(target, method):
    draws = METHODS[method](target)
    assert_gamma(draws)
    assert abs(draws.log_evidence - LOG_EVIDENCE) < STANDARD_ERRORS * draws.log_evidence_error
    assert draws.summary().names == ["rate", "wait"]


def test_fits_and_simulators_take_a_model(target):
    for fit in (mc.laplace(target), mc.vi(KEY, target)):
        draws = fit.draws(KEY, 100)
        np.testing.assert_allclose(draws["wait"], 1 / draws["rate"], rtol=1e-6)
        assert np.log(fit.mode["rate"]) == pytest.approx(np.log(SHAPE / RATE), abs=0.05)
    total = lambda data: data["counts"].sum()  # noqa: E731
    draws = mc.abc(
        KEY,
        target.prior,
        target.simulate,
        {"counts": COUNTS},
        summary=total,
        num_simulations=100_000,
        tolerance=1e-3,
    )
    assert_mean(draws, lambda p: p["rate"], SHAPE / RATE)


@pytest.mark.quick
def test_checks_take_draws_with_deterministic_sites(target, draws):
    assert_gamma(draws)
    left_out = stats.nbinom.logpmf(COUNTS, SHAPE - COUNTS, (RATE - 1) / RATE)
    for own in (draws, draws.resample(KEY, 10_000), mc.grid(target)):
        np.testing.assert_allclose(mc.loo(target, own).pointwise, left_out, atol=0.05)
    found = mc.evidence(KEY, target, draws)
    assert abs(found.log_evidence - LOG_EVIDENCE) < STANDARD_ERRORS * found.log_evidence_error
    assert mc.sensitivity(target, draws).table.names == ["rate"]
    assert_gamma(draws.reweight(mc.Target.from_numpyro(poisson, COUNTS, shape=3.0)), SHAPE + 1)
    assert_mean(draws.predictive(KEY, target.simulate), lambda p: p["counts"], SHAPE / RATE)


def test_deterministic_sites_are_extended_saved_thinned_and_kept(target, draws, tmp_path):
    assert_gamma(longer := draws.extend(num_draws=10))
    assert longer["wait"].shape[1] == draws.num_draws + 10
    draws.save(tmp_path / "draws")
    assert_identical(mc.load(tmp_path / "draws"), draws)
    assert mc.loo(target, mc.load(tmp_path / "draws")).elpd == mc.loo(target, draws).elpd
    for options in ({"thin": 3}, {"keep": "wait"}, {"keep": lambda p: {"wait": p["wait"]}}):
        own = mc.sample(KEY, target, num_draws=50, **options)
        assert own["wait"].shape == (own.num_chains, 50)
        row = own.summary()["wait"]
        assert abs(row["mean"] - RATE / (SHAPE - 1)) < STANDARD_ERRORS * row["mcse"]


def test_sites_too_large_for_memory_are_named_and_left_out(target, monkeypatch):
    monkeypatch.setattr(memory, "fits", lambda size: size == 0)
    with pytest.warns(mc.InferenceWarning, match="deterministic wait would not fit"):
        draws = mc.Draws({"rate": np.ones((2, 3))}).drawn_from(target)
    assert list(draws.values) == ["rate"]


def test_gradient_of_a_deterministic_site_by_an_argument():
    def wait(shape):
        target = mc.Target.from_numpyro(poisson, COUNTS, shape=shape)
        return mc.sample(KEY, target, num_chains=256, num_draws=200).mean()["wait"]

    # Four Monte Carlo errors of a covariance from 20,000 effective draws are 4%.
    assert float(jax.jit(jax.grad(wait))(2.0)) == pytest.approx(-RATE / (SHAPE - 1) ** 2, rel=0.05)


def every_support():
    sample, constraints = numpyro.sample, nd.constraints
    sample("real", nd.Normal(jnp.zeros(2)).to_event(1))
    sample("shifted", nd.Pareto(jnp.sqrt(4.0), 3.0))
    sample("below", nd.TruncatedNormal(high=1.0))
    sample("between", nd.Uniform(np.array([0.0, 1.0]), 3.0))
    sample("simplex", nd.Dirichlet(np.array([1.0, 2.0, 3.0])))
    sample("rows", nd.Dirichlet(np.array([1.0, 2.0, 3.0])).expand([2]))
    sample("factor", nd.LKJCholesky(3, 2.0))
    sample("correlation", nd.LKJ(3, 2.0))
    sample("covariance", nd.Wishart(5.0, np.eye(2)))
    sample("root", nd.WishartCholesky(5.0, np.eye(2)))
    sample("centred", nd.ZeroSumNormal(1.0, (3,)))
    ordered = sample("ordered", nd.ImproperUniform(constraints.ordered_vector, (), (3,)))
    numpyro.factor("pull", -(ordered**2).sum() / 2)


@pytest.mark.quick
def test_density_is_numpyros_and_jacobians_are_those_of_the_transforms(x64):
    target = mc.Target.from_numpyro(every_support)
    space = target.space
    free = np.random.default_rng(0).normal(size=space.size) / 2
    position, log_jacobian = jax.jit(space.constrain)(free)

    def in_numpyros_coordinates(free):
        trace = numpyro.handlers.trace(
            numpyro.handlers.substitute(every_support, space.constrain(free)[0])
        ).get_trace()
        inverse = {name: nd.biject_to(trace[name]["fn"].support).inv for name in position}
        return {name: inverse[name](trace[name]["value"]) for name in position}

    @jax.jit
    def expected(free):
        flat = lambda x: jax.flatten_util.ravel_pytree(in_numpyros_coordinates(x))[0]  # noqa: E731
        change = jnp.linalg.slogdet(jax.jacfwd(flat)(free))[1]
        potential = potential_energy(every_support, (), {}, in_numpyros_coordinates(free))
        return log_density(every_support, (), {}, position)[0], change - potential

    own = jax.jit(target.log_density)(position)
    np.testing.assert_allclose([own, own + log_jacobian], expected(free), rtol=1e-9)
    np.testing.assert_allclose(jax.jit(space.unconstrain)(position), free, atol=1e-9)
    assert jax.jit(space.contains)(position)
    with pytest.raises(ValueError, match="start of factor is outside its support"):
        space.as_start(position | {"factor": 2 * position["factor"]})


def test_supports_from_numpyro_are_sampled_and_saved(tmp_path):
    def model():
        factor = numpyro.sample("factor", nd.LKJCholesky(2, 2.0))
        numpyro.sample("rows", nd.Dirichlet(np.array([[1.0, 3.0], [2.0, 2.0]])))
        numpyro.deterministic("square", factor[1, 0] ** 2)

    target = mc.Target.from_numpyro(model)
    mc.grid(target, points=32).save(tmp_path / "grid")
    for draws in (mc.sample(KEY, target), mc.load(tmp_path / "grid").resample(KEY, 4000)):
        assert_mean(draws, lambda p: p["square"], 1 / 5)
        assert_mean(draws, lambda p: p["rows"][:, 0], [1 / 4, 1 / 2])


def test_a_bound_that_depends_on_a_parameter():
    def model():
        top = numpyro.sample("top", nd.Gamma(3.0, 1.0))
        numpyro.sample("x", nd.Uniform(0, top))

    target = mc.Target.from_numpyro(model)
    assert list(target.params) == ["top", "x_base"]
    for draws in (mc.sample(KEY, target), mc.importance(KEY, target, target.prior, num_draws=4000)):
        assert (draws["x"] <= draws["top"]).all()
        assert_mean(draws, lambda p: jnp.stack([p["top"], p["x"]]), [3, 1.5])
    assert abs(draws.log_evidence) < 1e-4


def test_data_past_a_moving_bound_have_no_density_even_without_validation():
    def model():
        top = numpyro.sample("top", nd.Gamma(3.0, 1.0))
        numpyro.sample("y", nd.Uniform(0, top), obs=2.0)

    with numpyro.validation_enabled(False):
        target = mc.Target.from_numpyro(model)
    assert target.log_density({"top": 1.9}) == -np.inf
    expected = stats.gamma.logpdf(4, 3) - np.log(4)
    assert float(target.log_density({"top": 4.0})) == pytest.approx(expected, rel=1e-5)


def test_discrete_sites_are_enumerated():
    def model():
        z = numpyro.sample("z", nd.Binomial(np.array([1, 3]), 0.5))
        numpyro.sample("coin", nd.Bernoulli(0.2))
        numpyro.sample("y", nd.Normal(z[0]), obs=1.0)

    draws = mc.sample(KEY, mc.Target.from_numpyro(model))
    assert_mean(draws, lambda p: jnp.append(p["z"], p["coin"]), [1 / (1 + np.exp(-0.5)), 1.5, 0.2])


@pytest.mark.quick
def test_scans_reparameterizers_masks_and_scales():
    y = np.array([0.5, np.nan, 2.0])

    @numpyro.handlers.reparam(config={"start": LocScaleReparam(0)})
    def model():
        def step(x, seen):
            x = numpyro.sample("x", nd.Normal(x))
            numpyro.sample("gap", nd.Uniform(x, x + 1))
            numpyro.sample("y", nd.Normal(x).mask(~jnp.isnan(seen)), obs=seen)
            return x, None

        start = numpyro.sample("start", nd.Normal(1.0, 2.0))
        scan(step, start, y)
        with numpyro.handlers.scale(scale=3.0):
            numpyro.sample("extra", nd.Normal(start), obs=0.0)

    target = mc.Target.from_numpyro(model)
    free = {"start_decentered": jnp.array(0.3), "x": jnp.arange(3.0), "gap": jnp.ones(3) / 4}
    position = {name.replace("gap", "gap_base"): x for name, x in free.items()}
    expected = -jax.jit(lambda p: potential_energy(model, (), {}, p))(free)
    assert float(jax.jit(target.log_density)(position)) == pytest.approx(float(expected), rel=1e-5)
    sites = target.deterministic(position)
    np.testing.assert_allclose(sites["start"], 1.6, rtol=1e-6)
    np.testing.assert_allclose(sites["gap"], np.arange(3) + jax.nn.sigmoid(0.25), rtol=1e-6)
    new = jax.jit(jax.vmap(target.simulate, (0, None)))(jax.random.split(KEY, 4000), position)
    errors = np.column_stack([new["y"] - position["x"], new["extra"] - 1.6])
    assert_average(errors[:, :, None] * errors[:, None], np.eye(4))
    prior = jax.jit(lambda key: target.prior.sample(key, (4000,)))(KEY)
    assert_average((prior["x"] - 1) ** 2, [5, 6, 7])


def regression(x, y):
    slope = numpyro.sample("slope", nd.Normal())
    numpyro.sample("y", nd.Normal(slope * x), obs=y)


@pytest.mark.quick
def test_arguments_as_users_hold_them():
    frame = pd.DataFrame({"x": [1, 2, 3], "y": [0.5, 2.0, 2.5], "note": list("abc")}, [7, 8, 9])
    x, y = frame.x.to_numpy(copy=True), frame.y.to_numpy(copy=True)
    expected = stats.norm.logpdf(0.7) + stats.norm.logpdf(y, 0.7 * x).sum()

    def from_matrix(matrix):
        regression(matrix @ jnp.array([1, 0]), matrix[:, 1])

    targets = [
        mc.Target.from_numpyro(regression, x, y=y),
        mc.Target.from_numpyro(regression, x.tolist(), y.tolist()),
        mc.Target.from_numpyro(regression, frame.x, frame.y),
        mc.Target.from_numpyro(lambda f: regression(f.x.values, f.y.values), frame),
        mc.Target.from_numpyro(lambda model: regression(model["x"], model["y"]), model=frame),
        mc.Target.from_numpyro(from_matrix, frame[["x", "y"]]),
    ]
    y += 1
    for target in targets:
        assert float(target.log_density({"slope": 0.7})) == pytest.approx(expected, rel=1e-5)
    other = mc.Target.from_numpyro(regression, x, y)
    assert jax.tree.structure(other) == jax.tree.structure(targets[0])  # So nothing recompiles.


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", nd.Normal())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((poisson, np.array([1, -2, 3])), r"counts\[1\] is NaN or outside"),
        ((regression, np.ones(3), np.array([1, 2, np.nan])), r"y\[2\] is NaN or outside"),
        ((lambda: numpyro.sample("n", nd.Poisson(3.0)),), "'n' is discrete"),
        ((lambda: numpyro.sample("v", nd.ProjectedNormal(np.ones(2))),), "'v' has the support"),
        ((lambda: numpyro.sample("y", nd.Normal(), obs=1.0),), "nothing can vary"),
        ((subsampled,), "subsampling"),
    ],
)
def test_models_that_cannot_be_targets(arguments, message):
    with pytest.raises(ValueError, match=message):
        mc.Target.from_numpyro(*arguments)


def test_a_masked_prior_is_not_a_proposal():
    target = mc.Target.from_numpyro(lambda: numpyro.sample("x", nd.Normal().mask(False)))
    with pytest.raises(ValueError, match="prior of x is improper or masked"):
        mc.direct(KEY, target.prior, 10)


def test_numpyros_distributions_propose_and_draw(target):
    kernel = mc.independence(target, nd.LogNormal(1.0, 0.5))
    assert_gamma(mc.sample(KEY, kernel))
    draws = mc.direct(jax.random.PRNGKey(0), {"w": nd.Dirichlet(np.array([1.0, 3.0]))}, 4000)
    assert_mean(draws, lambda p: p["w"], [0.25, 0.75])
