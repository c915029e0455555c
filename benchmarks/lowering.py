"""Loops and operations in the sampler's program for CUDA, which needs no GPU to read.

python benchmarks/lowering.py path/to/posteriordb
"""

import sys
from collections import Counter

import jax
import numpy as np
import posteriors
from jax.extend.mlir import ir

import jaxmc as mc
from jaxmc.chains.launch import launch
from jaxmc.chains.request import request_of
from jaxmc.chains.runner import advance_on

_FREE = ("constant", "broadcast_in_dim", "reshape", "return", "convert")


def count(operation, functions, depth, counts):
    """Operations by how many loops they are in, with calls followed."""
    name = operation.operation.name.split(".")[-1]
    if name == "call":
        operation = functions[ir.FlatSymbolRefAttr(operation.attributes["callee"]).value]
    elif name not in _FREE:
        counts[depth, name] += 1
    if name in ("func", "call", "while", "case"):
        for region in operation.regions:
            for inner in region.blocks[0].operations:
                count(inner, functions, depth + (name == "while"), counts)
    return counts


def main():
    jax.default_backend = lambda: "gpu"  # jaxmc then traces what it would for an accelerator.
    print("| Posterior | Loops | Branches | Operations for each leapfrog step | For each draw |")
    print("|---" * 5 + "|")
    for name in ("eight_schools", "kidiq", "radon", "irt"):
        target = mc.Target(*posteriors.load(name, sys.argv[1]))
        request = request_of(1, None, None, None)
        state = launch(jax.random.key(0), target, None, 4096, None, request, None, None).state
        sizes = {"capacity": 64, "round_length": 4, "mesh": None}
        traced = advance_on.trace(state.kernel, state.chains, np.int32(64), **sizes)
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
        functions = {own.name.value: own for own in module.body.operations}
        counts = count(functions["main"], functions, 0, Counter())
        cells = [sum(n for (_, own), n in counts.items() if own == k) for k in ("while", "case")]
        cells += [sum(n for (own, _), n in counts.items() if own == depth) for depth in (2, 1)]
        print(f"| `{name}` | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
