"""The bytes that devices exchange, read from the compiled programs. Nothing is run.

python benchmarks/communication.py [--chains 1048576] [--devices 64] [--dimension 100]
"""

import argparse
import math
import re
from collections import Counter

import jax
import numpy as np

import jaxmc as mc
from jaxmc.chains import rounds
from jaxmc.chains.launch import _begin_on_target
from jaxmc.chains.runner import advance_on
from jaxmc.devices import mesh_of

COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
ARRAY = re.compile(r"(?:pred|[fsu](\d+))\[([\d,]*)\]")


def collectives(text):
    """For each collective in a program's text, its kind and the bytes of its result on a device."""
    for line in text.splitlines():
        if found := COLLECTIVE.search(line):
            size = sum(
                int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
                for bits, shape in ARRAY.findall(found[1])
            )
            yield found[2], size


def compiled(function, *arguments, **options):
    """The program's text, and stand-ins for its results."""
    program = function.lower(*arguments, **options).compile()
    results = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        program.out_info,
        program.output_shardings,
    )
    return program.as_text(), results


def programs(kernel, chains, mesh):
    """The texts of the two programs of a warm-up round, and its length."""
    plan = rounds.make_plan(kernel, chains, None, mesh)
    begin = jax.jit(_begin_on_target, static_argnames=("num_chains", "plan"))
    _, (state, _) = compiled(begin, jax.random.key(0), kernel, None, num_chains=chains, plan=plan)
    sizes = {"capacity": plan.round_length, "round_length": plan.round_length, "mesh": mesh}
    steps, (_, record) = compiled(advance_on, state.kernel, state.chains, np.int32(1), **sizes)
    close = jax.jit(rounds.close_round, static_argnames="plan")
    return steps, compiled(close, state, record, plan=plan)[0], plan.round_length


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=2**20)
    parser.add_argument("--devices", type=int, default=64)
    parser.add_argument("--dimension", type=int, default=100)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)
    target = mc.Target(lambda x: -(x**2).sum() / 2, mc.real(options.dimension))
    steps, close, length = programs(mc.hmc(target), options.chains, mesh_of(None))
    print(f"Stepping: {len(list(collectives(steps)))} collectives.")
    print(f"Closing a round of {length} steps:")
    counts, sizes = Counter(), Counter()
    for name, size in collectives(close):
        counts[name] += 1
        sizes[name] += size
    for name in counts:
        print(f"  {counts[name]:3} x {name}: {sizes[name] / 1e6:,.3f} MB")


if __name__ == "__main__":
    main()
