"""Make a custom derivative rule and its function agree about what `vmap` does to their results.

Under `grad(jit(vmap(f)))` JAX batches the function first and the rule later, and assumes that the
batch axis came out in the same place. It does not for a constant, whose derivative is batched.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmc.trees import PyTree, is_traced


def batched_like(tree: PyTree, inputs: PyTree) -> PyTree:
    """`tree`; under a `vmap` that reaches any of the `inputs`, with the batch axis first."""
    if not (traced := list(filter(is_traced, jax.tree.leaves(inputs)))):
        return tree
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, _tie.bind(*leaves, *traced, count=len(leaves)))


def _batch(arguments: Any, axes: Any, *, count: int) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    pairs = zip(arguments[:count], axes, strict=False)
    leaves = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    return _tie.bind(*leaves, *arguments[count:], count=count), [0] * count


_tie = Primitive("batched_like")
_tie.multiple_results = True
_tie.def_impl(lambda *xs, count: xs[:count])
_tie.def_abstract_eval(lambda *xs, count: xs[:count])
mlir.register_lowering(_tie, lambda _, *xs, count: xs[:count])
ad.primitive_jvps[_tie] = lambda xs, dots, count: (_tie.bind(*xs, count=count), dots[:count])
batching.primitive_batchers[_tie] = _batch
