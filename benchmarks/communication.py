"""The bytes that devices exchange, read from the compiled programs. Nothing is run.

python benchmarks/communication.py [--chains 1000000] [--devices 64] [--dimension 100]
"""

import argparse
import math
import re

import jax
import numpy as np

import jaxmc as mc
from jaxmc.chains import rounds, tracking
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
    """The text of each program that a run with keep=() repeats."""
    plan = rounds.make_plan(kernel, chains, None, mesh)
    begin = jax.jit(_begin_on_target, static_argnames=("num_chains", "plan"))
    _, (state, _) = compiled(begin, jax.random.key(0), kernel, None, num_chains=chains, plan=plan)
    sizes = {"capacity": plan.round_length, "round_length": plan.round_length, "mesh": mesh}
    steps, (_, record) = compiled(advance_on, state.kernel, state.chains, np.int32(1), **sizes)
    yield "Warm-up steps", steps
    close = jax.jit(rounds.close_round, static_argnames="plan")
    yield (
        f"The end of a round of {plan.round_length} steps",
        compiled(close, state, record, plan=plan)[0],
    )
    keep = tracking.keep_of((), kernel.target.space.shapes)
    _, (tracked, states) = compiled(tracking.track, state.kernel, keep, state.chains.states)

    def by_chain(x):
        spec = jax.P(*[None] * (x.ndim - 1), mesh.axis_names)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    chains = state.chains._replace(states=jax.tree.map(by_chain, states))
    steps, (ended, _) = compiled(advance_on, tracked, chains, np.int32(1), **sizes)
    yield "Sampling steps", steps
    account = tracking.account_of(tracked, ended.states)._replace(shapes=())
    yield "A check", compiled(tracking.digest_on_devices, account, 1000, mesh)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=10**6)
    parser.add_argument("--devices", type=int, default=64)
    parser.add_argument("--dimension", type=int, default=100)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)
    target = mc.Target(lambda x: -(x**2).sum() / 2, mc.real(options.dimension))
    for name, text in programs(mc.hmc(target), options.chains, mesh_of(None)):
        sizes = [size for _, size in collectives(text)]
        print(f"{name}: {len(sizes)} collectives, {sum(sizes) / 1e6:,.2f} MB")


if __name__ == "__main__":
    main()
