"""Parameters that take one of finitely many values."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmc.failure import as_shape
from jaxmc.model.data import as_numbers, as_stored
from jaxmc.model.supports import Shape, Support
from jaxmc.trees import is_traced, namespace, pytree, static
from jaxmc.widening import remembered

_MOST_VALUES = 1_000_000
_FEW_VALUES = 32


@pytree
class Discrete(Support):
    """Each value owns an equal part of (-2, 2), and the parts repeat beyond it.

    No kernel moves in those coordinates: they only let starts be drawn, and chains be watched,
    as for any other parameter.
    """

    values: Any  # In increasing order.
    shape: Shape = static()
    is_entrywise: ClassVar = True

    def dtype(self, real: np.dtype) -> np.dtype:
        return self.values.dtype

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        count = len(self.values)
        index = jnp.floor((free + 2) / 4 * count).astype(int) % count
        return jnp.asarray(self.values)[index].reshape(self.shape), 0.0

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return (self.index(value).ravel() + 0.5) * 4 / len(self.values) - 2

    def index(self, value: jax.Array) -> jax.Array:
        method = "compare_all" if len(self.values) <= _FEW_VALUES else "scan"
        return jnp.searchsorted(self.values, value, method=method)

    def contains(self, value: Any) -> Any:
        return namespace(value).isin(value, self.values).all()

    def describe(self) -> str:
        return f"one of {self.values}"


@remembered
def discrete(values: Any, shape: int | Shape = ()) -> Support:
    """Entries that each take one of `values`, such as `range(1, 8)` or `[0.5, 1, 2]`."""
    if hasattr(values, "__len__") and len(values) > _MOST_VALUES:
        raise ValueError(f"discrete takes up to {_MOST_VALUES:,} values, got {len(values):,}.")
    if is_traced(values):
        return Discrete(jnp.sort(jnp.asarray(values)), as_shape(shape))
    given = as_numbers("values", sorted(values) if isinstance(values, set) else values)
    if given.ndim != 1 or not len(given) or not np.isfinite(given).all():
        raise ValueError(f"values must list finite numbers, as range(1, 8) does; got {values!r}.")
    held = np.sort(as_stored("values", given.astype(int if given.dtype.kind in "iub" else float)))
    if (repeated := held[1:][held[1:] == held[:-1]]).size:
        raise ValueError(f"values must differ, but {repeated[0]} is there twice in {held.dtype}.")
    return Discrete(held, as_shape(shape))
