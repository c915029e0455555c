"""A log-density over a pytree of parameters, with its data."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import is_staged, make_room
from jaxmc.devices import outside_users_mesh
from jaxmc.extras import optional
from jaxmc.failure import a_function
from jaxmc.model.data import as_stored_and_given
from jaxmc.model.fingerprint import fingerprint
from jaxmc.model.program import Operations, Program, trace
from jaxmc.model.sites import Sites
from jaxmc.model.space import Space, space_of
from jaxmc.model.sparing import LARGE_ARRAY, sparing
from jaxmc.trees import Key, PyTree, named_leaves
from jaxmc.widening import in_64_bit_mode, remember, remembered, twin_of

UserFunction: TypeAlias = Callable[..., Any]


class Point(NamedTuple):
    """A place in unconstrained space, with the log-density there (Jacobian included)."""

    free: Any  # Each of these two is None for a kernel that has no use for it.
    log_density: jax.Array
    gradient: Any


@jax.tree_util.register_pytree_node_class
class Target:
    """A log-density over `params`, a pytree of supports, on the scale the user thinks in.

    The function is called as `log_density(position, data)`, or `log_density(position)` when
    there is no data, and returns a scalar. Data, and values that the function closes over, are
    taken as they are now.

    >>> import jaxmc as mc
    >>> target = mc.Target(lambda p: -p["rate"], {"rate": mc.positive()})
    >>> float(target.log_density({"rate": 2.0}))
    -2.0
    """

    space: Space
    data: PyTree
    _terms: dict[str, Any]  # A `Program` for each of the user's functions, or one `Sites`.
    # These are not leaves, so `jit` does not return them.
    _functions: dict[str, UserFunction] | None = None
    _numpyro: Any = None

    def __init__(self, log_density: UserFunction, params: PyTree, data: Any = None) -> None:
        self._build({"log_density": log_density}, params, data)

    @classmethod
    def bayes(
        cls,
        log_prior: UserFunction,
        log_likelihood: UserFunction,
        params: PyTree,
        data: Any = None,
    ) -> "Target":
        """A target in two parts. `log_likelihood` may return one term per observation."""
        functions = {"log_prior": log_prior, "log_likelihood": log_likelihood}
        return _of_functions(functions, params, data)

    @classmethod
    def from_numpyro(cls, model: UserFunction, /, *args: Any, **kwargs: Any) -> "Target":
        """The posterior of `model(*args, **kwargs)`, with a parameter for each latent site.

        The draws of every method also hold the model's deterministic sites.
        """
        optional("numpyro", "numpyro")
        from jaxmc.model.from_numpyro.reading import read

        with outside_users_mesh((args, kwargs)):
            return _of_sites(*read(model, args, kwargs))

    @classmethod
    def without_density(cls, space: Space) -> "Target":
        """All of a target that a file holds."""
        return cls.tree_unflatten(None, (space, None, {}))

    def stored_fields(self) -> dict[str, Any]:
        return {"space": self.space}

    @property
    def params(self) -> PyTree:
        """The pytree of supports."""
        return self.space.params

    @property
    def has_prior(self) -> bool:
        return "log_prior" in self._terms or self.sites is not None

    @property
    def sites(self) -> Sites | None:
        return self._terms.get("sites")

    @property
    def prior(self) -> Any:
        """Of a NumPyro model, as a proposal for `mc.smc`, `mc.abc`, `mc.direct` and the rest."""
        if self._numpyro is None:
            raise ValueError("Only a target straight from Target.from_numpyro can draw samples.")
        return self._numpyro

    def simulate(self, key: Key, position: PyTree) -> dict[str, jax.Array]:
        """New data for each observed site of a NumPyro model."""
        return self.prior.simulate(key, position)

    def deterministic(self, position: PyTree) -> dict[str, jax.Array]:
        """The deterministic sites of a NumPyro model."""
        if self.sites is None:
            return {}
        own = self._in_this_mode
        return own._terms["sites"].deterministic(own._cast(position))

    def prior_reads_data(self) -> list[bool]:
        """For each leaf of the data."""
        if self.data is None:
            return []
        return self._terms["log_prior"].operations.reads[len(self.space.supports) :]

    def with_data(self, data: PyTree) -> "Target":
        """For data of the same shapes and types."""
        return self.tree_unflatten(None, (self.space, data, self._terms))

    def with_term(self, term: Any) -> "Target":
        """With another density, which like a `Program` is a pytree and has `operations`."""
        return self.tree_unflatten(None, (self.space, self.data, {"log_density": term}))

    def retraced(self, data: PyTree) -> "Target":
        """For the same data in other types, if the functions still give what they gave."""
        if self._functions is None:
            raise ValueError("A target that came out of jit cannot be traced again.")
        target = _of_functions(self._functions, self.params, data)
        free = jnp.linspace(0.1, 0.9, self.space.size)
        old, new = (own.unconstrained_log_density(free) for own in (self, target))
        if not np.allclose(old, new, equal_nan=True):
            raise ValueError("The target's functions have changed since it was made.")
        return target

    @property
    def largest_array(self) -> int:
        """How many numbers the largest array of one evaluation holds."""
        return max(self.space.size, self.largest_operations.largest_array)

    @property
    def largest_operations(self) -> Operations:
        return max((t.operations for t in self._terms.values()), key=lambda own: own.largest_array)

    @property
    def largest_literal(self) -> float:
        return max(term.operations.largest_literal for term in self._terms.values())

    @property
    def largest_varying(self) -> int:
        """`largest_array`, less any large one that all chains share."""
        if self.largest_array < LARGE_ARRAY:
            return self.largest_array
        count = len(self.space.supports)
        return max(term.operations.largest_array_from(count) for term in self._terms.values())

    @property
    def cost(self) -> int:
        """Roughly the nanoseconds that a CPU core takes for each point of a large batch."""
        return 4 + 2 * self.space.size + self.largest_array

    def log_density(self, position: PyTree) -> jax.Array:
        """The user's log-density at `position`, with no Jacobian."""
        terms = [jnp.sum(term) for term in self.terms(position).values()]
        return sum(terms[1:], terms[0]).astype(self._in_this_mode.space.dtype)

    def terms(self, position: PyTree) -> dict[str, jax.Array]:
        """What each of the user's functions returns, by the name of its argument."""
        if (own := self._in_this_mode) is not self:
            return own.terms(position)
        position = self._cast(position)
        if self.sites is not None:
            return self.sites.terms(position)
        return {name: term(position, self.data) for name, term in self._terms.items()}

    def log_density_change(self, old: "Target", position: PyTree) -> jax.Array:
        """Term by term if they match, so that a large likelihood cannot round a prior's change."""
        terms = [own.terms(position) for own in (self, old)]
        if jax.tree.map(jnp.shape, terms[0]) != jax.tree.map(jnp.shape, terms[1]):
            return self.log_density(position) - old.log_density(position)
        changes = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sum(a - b), *terms))
        return jnp.asarray(sum(changes), self.space.dtype)

    def unconstrained_log_density(self, free: jax.Array) -> jax.Array:
        """The log-density of the flat unconstrained vector `free`."""
        position, log_jacobian = self.space.constrain(free)
        return self.log_density(position) + log_jacobian

    def sparingly(self, method: Callable[["Target", Any], Any], argument: PyTree) -> Any:
        """`method(self, argument)`, in bounded memory under `vmap`."""
        return sparing(method, self.largest_varying)(self, argument)

    @jax.jit
    def evaluate(self, free: jax.Array) -> Point:
        return self.sparingly(Target._evaluate, free)

    def _evaluate(self, free: jax.Array) -> Point:
        # Custom derivative rules are traced only here, so they need the precision set again.
        with jax.default_matmul_precision("highest"):
            return Point(free, *jax.value_and_grad(self.unconstrained_log_density)(free))

    def has_gradient(self) -> bool:
        """False if JAX cannot differentiate it, as with a callback or a `while_loop` inside."""
        try:
            jax.eval_shape(
                self.evaluate, jax.ShapeDtypeStruct((self.space.size,), self.space.dtype)
            )
        except (ValueError, NotImplementedError, TypeError):
            return False
        return True

    @jax.jit
    def fingerprint(self) -> jax.Array:
        """32 bits that change with the functions, the bounds or the data."""
        code = [term.operations.checksum for term in self._terms.values()]
        return fingerprint([np.array(code, np.uint32), self])

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}: {s.shape}" for name, s in self.space.supports)
        return f"Target({listed})"

    def tree_flatten(self) -> tuple[PyTree, None]:
        return (self.space, self.data, self._terms), None

    @classmethod
    def tree_unflatten(cls, _: None, children: PyTree) -> "Target":
        target = object.__new__(cls)
        target.space, target.data, target._terms = children
        return target

    def _build(self, functions: dict[str, UserFunction], params: PyTree, data: Any) -> None:
        with outside_users_mesh((params, data)):
            self.space, self._functions = space_of(params), functions
            self.data, given = as_stored_and_given(data)
        self._terms = {name: self._trace(name, f) for name, f in functions.items()}
        remember(self, _of_functions, functions, self.params, given)
        self._make_room()

    @property
    def _in_this_mode(self) -> "Target":
        """A user's function that closes over it may be called in a run that went on in float64."""
        return (in_64_bit_mode() and twin_of(self)) or self

    def _cast(self, position: PyTree) -> PyTree:
        if self.sites is not None:  # A position from its draws has deterministic sites too.
            position = {name: position[name] for name in self.params}
        return jax.tree.map(
            lambda like, value: jnp.asarray(value, like.dtype).reshape(like.shape),
            self.space.shapes,
            position,
        )

    def _make_room(self) -> None:
        if not is_staged(self):
            _before_first_use(tuple(term.operations.checksum for term in self._terms.values()))

    def _trace(self, name: str, function: UserFunction) -> Program:
        a_function(name, function)
        try:
            program = trace(function, self.space.shapes, *[self.data] * (self.data is not None))
        except Exception as error:
            error.add_note(self._explain_call(name))
            raise
        result = program.operations.result
        if not isinstance(result, jax.ShapeDtypeStruct) or result.dtype.kind not in "fiu":
            raise TypeError(f"{name} must return a real number, got {result}.")
        if name == "log_likelihood":
            self._refuse_accidental_broadcast(result.shape, program)
        elif result.shape:
            raise ValueError(
                f"{name} must return a scalar, but returned shape {result.shape}. "
                "Sum its terms, as in norm.logpdf(y, mu, sigma).sum()."
            )
        return program

    def _explain_call(self, name: str) -> str:
        call = "position" if self.data is None else "position, data"
        note = f"jaxmc traced {name}({call}) with parameters {_shapes(self.space.shapes)}"
        if self.data is None:
            return f"{note}."
        return f"{note} and data {_shapes(self.data)}. Data is traced too: take sizes from .shape."

    def _refuse_accidental_broadcast(self, shape: tuple[int, ...], program: Program) -> None:
        """A column against a row makes n x n terms out of n observations."""
        if len(shape) != 2 or shape[0] != shape[1] or shape[0] < 2:
            return
        held = jax.tree.leaves((self.data, program.constants))
        if not any(leaf.size >= shape[0] ** 2 for leaf in held):
            raise ValueError(
                f"log_likelihood returned shape {shape}, more terms than the data "
                f"{_shapes(self.data)} has observations. An array of shape ({shape[0]}, 1) "
                f"probably met one of shape ({shape[0]},): flatten the first with .ravel()."
            )


def _of_functions(functions: dict[str, UserFunction], params: PyTree, data: Any) -> Target:
    target = object.__new__(Target)
    target._build(functions, params, data)
    return target


@remembered
def _of_sites(params: PyTree, freeze: Callable[[Space], Sites], model: Any) -> Target:
    space = space_of(params)
    target = Target.tree_unflatten(None, (space, None, {"sites": freeze(space)}))
    target._numpyro = model
    target._make_room()
    return target


@cache
def _before_first_use(model: tuple[int, ...]) -> None:
    make_room()


def as_target(target: Any) -> Target:
    if not isinstance(target, Target):
        raise TypeError(f"target must be an mc.Target(log_density, params), got {target!r}.")
    return target


def _shapes(tree: PyTree) -> str:
    return "{" + ", ".join(f"{name}: {np.shape(leaf)}" for name, leaf in named_leaves(tree)) + "}"
