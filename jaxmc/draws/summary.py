"""A table of posterior summaries that reads well as text and in a notebook."""

import html
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmc.extras import optional
from jaxmc.trees import PyTree, entry_name, named_leaves

_MOST_ROWS = 120
_ROWS_PER_LONG_PARAMETER = 8


@dataclass(frozen=True, repr=False)
class Summary:
    """One row per scalar entry. `summary["beta[0]"]["mean"]` reads one figure."""

    names: list[str]
    columns: dict[str, np.ndarray]
    caption: str
    problems: list[str]

    def __getitem__(self, name: str) -> dict[str, float]:
        if name not in self.names:
            raise KeyError(f"No row is called {name!r}; the first is {self.names[0]!r}.")
        row = self.names.index(name)
        return {heading: float(column[row]) for heading, column in self.columns.items()}

    def to_pandas(self) -> Any:
        """A data frame of every row, with the caption and the problems in its `attrs`."""
        frame = optional("pandas", "pandas").DataFrame(self.columns, self.names, dtype=float)
        frame.attrs = {"caption": self.caption, "problems": list(self.problems)}
        return frame

    def __repr__(self) -> str:
        rows = [["", *self.columns], *self._rows()]
        widths = [max(len(row[i]) for row in rows) for i in range(len(rows[0]))]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, "", *self._notes()])

    def _repr_html_(self) -> str:
        def cells(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        head = cells("th", ["", *self.columns])
        body = "".join(f"<tr>{cells('th', r[:1])}{cells('td', r[1:])}</tr>" for r in self._rows())
        # These classes keep notebooks from typesetting dollar signs in names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table><thead><tr>{head}</tr></thead>'
            f"<tbody>{body}</tbody></table>{cells('p', self._notes())}</div>"
        )

    def _notes(self) -> list[str]:
        verdict = [f"Problem: {problem}" for problem in self.problems] or ["No problems found."]
        return [self.caption, *verdict]

    def _rows(self) -> list[list[str]]:
        if len(self.names) <= _MOST_ROWS:
            return [self._row(i) for i in range(len(self.names))]
        by_parameter: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            by_parameter.setdefault(name.rpartition("[")[0] or name, []).append(i)
        rows = []
        for indices in by_parameter.values():
            rows += [self._row(i) for i in indices[:_ROWS_PER_LONG_PARAMETER]]
            if (hidden := len(indices) - _ROWS_PER_LONG_PARAMETER) > 0:
                rows.append([f"... {hidden:,} more", *[""] * len(self.columns)])
        return rows

    def _row(self, i: int) -> list[str]:
        def text(heading: str, value: float) -> str:
            if not math.isfinite(value):
                return str(value)
            if heading.startswith("ess"):
                return f"{value:,.0f}"
            if heading == "rhat":
                return f"{value:.3f}"
            if heading.endswith(("mcse", "error")):
                return f"{value:.2g}"
            if "sd" not in self.columns:
                return f"{value:.3g}"
            return _to_precision_of(float(self.columns["sd"][i]), value)

        return [self.names[i], *(text(h, float(c[i])) for h, c in self.columns.items())]


def tabulate(table: dict[str, PyTree], caption: str, problems: list[str]) -> Summary:
    """A row for each entry of the first column, with NaN where another has none."""
    first = named_leaves(next(iter(table.values())))

    def column(tree: PyTree) -> np.ndarray:
        own = dict(named_leaves(tree))
        return np.concatenate(
            [np.ravel(own.get(name, np.nan * np.asarray(x))) for name, x in first]
        )

    names = [entry_name(name, leaf.shape, i) for name, leaf in first for i in range(leaf.size)]
    return Summary(names, {h: column(tree) for h, tree in table.items()}, caption, problems)


def _to_precision_of(sd: float, value: float) -> str:
    """`value` down to the third significant digit of `sd`."""
    if not 0 < sd < math.inf:
        return f"{value:.6g}"
    decimals = 2 - math.floor(math.log10(sd))
    if -4 <= decimals <= 7:
        return f"{value:.{max(decimals, 0)}f}"
    return f"{value:.{max(0, decimals + math.floor(math.log10(abs(value) or sd)))}e}"
