"""Which inputs can make a program's result jump. Autodiff sees no slope in a jump, though an
average over random inputs has one."""

from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxmc.derivatives import is_float, refuse_derivatives
from jaxmc.model.program import Program
from jaxmc.trees import PyTree

_STEP_FUNCTIONS = {"sign", "floor", "ceil", "round", "rem"}
_ALMOST_CONSTANT = {"eq", "ne", "is_finite"}


def is_smooth(program: Program) -> bool:
    return not any(_jumps_in(program.operations.jaxpr))


def guard_jumps(why: str, program: Program, *arguments: PyTree) -> tuple[Program, Any]:
    """The program and its arguments, refusing any derivative that could reach a jump."""
    leaves, structure = jax.tree.flatten((program.constants, arguments))
    pairs = zip(leaves, _jumps_in(program.operations.jaxpr), strict=True)
    constants, arguments = jax.tree.unflatten(
        structure, [refuse_derivatives(x, why) if jumps else x for x, jumps in pairs]
    )
    return replace(program, constants=constants), arguments


def _jumps_in(jaxpr: Jaxpr) -> list[bool]:
    """For each input, whether it is a float that reaches a comparison or a rounding."""
    reaching: set[Any] = set()
    for equation in reversed(jaxpr.eqns):
        feeds = any(v in reaching for v in equation.outvars)
        for v, jumps in zip(equation.invars, _own_jumps(equation), strict=True):
            if (feeds or jumps) and not isinstance(v, Literal) and is_float(v.aval):
                reaching.add(v)
    return [v in reaching for v in jaxpr.invars]


def _own_jumps(equation: JaxprEqn) -> list[bool]:
    name, count = equation.primitive.name, len(equation.invars)
    if name in _ALMOST_CONSTANT or name.startswith(("custom_jvp", "custom_vjp")):
        return [False] * count  # A custom rule is trusted, as that of a gamma draw is.
    if not (inner := list(jaxprs_in_params(equation.params))):
        discrete = not all(is_float(v.aval) for v in equation.outvars)
        return [discrete or name in _STEP_FUNCTIONS] * count
    if name == "jit":
        return _jumps_in(inner[0])
    # In a loop any input may reach the others.
    return [any(any(_jumps_in(jaxpr)) for jaxpr in inner)] * count
