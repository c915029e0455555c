"""How many copies of a program may run at once on a CPU.

A large batch of factorizations holds one of XLA's threads while it waits for the others. With as
many such batches under way as there are threads, the process hangs.
"""

import math
from functools import lru_cache

from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from jaxmc.parallel import core_count

_LAPACK = {"cholesky", "triangular_solve", "lu", "eig", "eigh", "svd", "schur", "hessenberg"}
_LAPACK |= {"qr", "geqrf", "geqp3", "householder_product", "tridiagonal", "tridiagonal_solve"}
# jaxlib shares out a batch from 200,000 operations, and a factorization can take 25 n³.
_LARGE_BATCH = 200_000 // 25
_BATCHES_PER_PROGRAM = 4


@lru_cache(32)
def most_copies(program: Jaxpr) -> int | None:
    """None if there is no limit."""
    return max(1, core_count() // _BATCHES_PER_PROGRAM) if _holds_threads(program) else None


def _holds_threads(program: Jaxpr) -> bool:
    return any(map(_is_large_batch, program.eqns)) or any(map(_holds_threads, subjaxprs(program)))


def _is_large_batch(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _LAPACK:
        return False
    shapes = [getattr(x.aval, "shape", ()) for x in equation.invars]
    return any(len(s) > 2 and math.prod(s) * min(s[-2:]) >= _LARGE_BATCH for s in shapes)
