"""Write docs/api.md from the docstrings: python docs/build_api.py"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import jaxmc as mc
from jaxmc.approximate.gaussian import Gaussian
from jaxmc.approximate.vi import Variational
from jaxmc.dist.base import Distribution, Scalar
from jaxmc.draws.summary import Summary

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

`python docs/build_api.py` builds this page from the docstrings. The other pages explain and give
examples."""

# The members that users call; the others serve jaxmc's own modules.
MEMBERS = {
    mc.Target: "bayes from_numpyro params log_density prior simulate deterministic",
    mc.Draws: """values stats num_chains num_draws log_weights log_evidence log_evidence_error
        divergences interrupted is_float64 problems mean sd quantile interval mcse ess rhat summary
        density map expect probability predictive resample reweight of_parameters extend save
        to_arviz""",
    mc.State: "replace",
}
NEVER_CALLED = {"Distribution", "Update"}
RETURNED = {
    "summary": {Summary: "to_pandas"},
    "fit": {
        Gaussian: "mode covariance names log_evidence log_evidence_error problems sample log_prob "
        "draws",
        Variational: "elbo elbo_trace pareto_k",
    },
    "distribution": {Distribution: "sample log_prob mean sd", Scalar: "cdf quantile interval"},
}


def signature(thing) -> str:
    """Without its types."""
    given = inspect.signature(thing).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in given if own.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"').replace("<factory>", "{}")


def prose(name: str, thing) -> str:
    """The docstring without its doctest, with its arguments as a list."""
    if not thing.__doc__:
        raise ValueError(f"{name} has no docstring.")
    text = inspect.cleandoc(thing.__doc__).partition(">>>")[0].strip()
    text = re.sub(r"\n {8}", " ", text).replace("Args:\n", "").replace("Returns:\n    ", "Returns ")
    return re.sub(r"\n {4}", " ", re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE))


def entry(name: str, thing, called: bool = True) -> str:
    call = signature(thing) if called and callable(thing) else ""
    return f"**`{name}{call}`**\n\n{prose(name, thing)}"


def members(prefix: str, kind: type, names: str) -> Iterator[str]:
    for name in names.split():
        member = getattr(kind, name)
        owner = f"mc.{kind.__name__}" if inspect.ismethod(member) else prefix
        yield entry(f"{owner}.{name}", member)


def paragraphs() -> Iterator[str]:
    public = {name: getattr(mc, name) for name in mc.__all__}
    yield from (HEAD, "## Functions")
    for name, thing in public.items():
        if not (inspect.ismodule(thing) or inspect.isclass(thing)):
            yield entry(f"mc.{name}", thing)
    for kind, names in MEMBERS.items():
        yield f"## {kind.__name__}"
        yield entry(f"mc.{kind.__name__}", kind, called=kind is not mc.Draws)
        yield from members(kind.__name__.lower(), kind, names)
    yield "## Errors"
    for kind in (mc.InferenceError, mc.InferenceWarning):
        yield entry(f"mc.{kind.__name__}", kind, called=False)
    for prefix, kinds in RETURNED.items():
        yield f"## A {prefix}"
        for kind, names in kinds.items():
            yield prose(kind.__name__, kind)
            yield from members(prefix, kind, names)
    for name, module in public.items():
        if inspect.ismodule(module):
            yield from (f"## mc.{name}", prose(name, module))
            for own in module.__all__:
                yield entry(f"mc.{name}.{own}", getattr(module, own), own not in NEVER_CALLED)


def text() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
