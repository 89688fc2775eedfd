"""Fits the constants to timings, and writes them as C++."""

from pathlib import Path
from typing import Any

import numpy
from scipy.optimize import least_squares

from .model import CUBLAS, Array, Planner, Product

# Ranking a shape's plans matters more than the time itself, which only chooses between kernels.
_RANKING_WEIGHT = 2
# Beside the SIMT kernel, cuBLAS's time is bounded from below. Predicting too much then weighs this
# many times more.
_BOUND_WEIGHT = 8
# Keeps a constant that the timings say little about near its present value.
_PULL = 0.05
# Errors beyond this count linearly, so that a few odd shapes cannot bend the fit.
_USUAL_ERROR = 0.05


class _Timings:
    """Every timed plan of some shapes, side by side."""

    def __init__(self, planner: Planner, rows: list[dict[str, Any]], sm_count: int) -> None:
        self._planner, self._sm_count = planner, sm_count
        timed = [
            (shape, row["product"], plan, time)
            for shape, row in enumerate(rows)
            for plan, time in zip(row["plans"], row["times"], strict=True)
            if plan != CUBLAS or not Product(*row["product"]).is_for_tensor_cores
        ]
        self.shapes, self.products, self.plans, self.times = map(
            numpy.array, zip(*timed, strict=True)
        )
        self.is_ours = (self.plans != CUBLAS).any(1)
        self.best = numpy.full(len(rows), numpy.inf)
        numpy.minimum.at(self.best, self.shapes[self.is_ours], self.times[self.is_ours])

    def predict(self, constants: Array) -> Array:
        return self._planner.predict(self.products, self.plans, self._sm_count, constants)

    def errors(self, constants: Array) -> Array:
        errors = numpy.log(self.predict(constants) / self.times)
        # Only the plans that could be chosen need be right.
        weights = self.is_ours * (self.best[self.shapes] / self.times) ** 3
        means = numpy.bincount(self.shapes, errors * weights) / numpy.bincount(self.shapes, weights)
        cublas = (errors / numpy.where(errors < 0, _BOUND_WEIGHT, 1))[~self.is_ours]
        ranking = _RANKING_WEIGHT * weights * (errors - means[self.shapes])
        return numpy.concatenate([means, ranking, cublas])

    def regrets(self, constants: Array) -> Array:
        """For each shape, how much slower than the best its first-ranked plan is."""
        order = numpy.lexsort([self.predict(constants), ~self.is_ours, self.shapes])
        firsts = order[numpy.unique(self.shapes[order], return_index=True)[1]]
        return self.times[firsts] / self.best - 1


def fit(planner: Planner, timings: dict[str, Any]) -> Array:
    """Every fifth shape is left out of the fit, and judges it."""
    start, rows, sm_count = planner.present_constants, timings["rows"], timings["sm_count"]
    fitted = _Timings(planner, [row for i, row in enumerate(rows) if i % 5], sm_count)

    def residuals(logs: Array) -> Array:
        return numpy.concatenate([fitted.errors(start * numpy.exp(logs)), _PULL * logs])

    found = least_squares(residuals, 0 * start, loss="soft_l1", f_scale=_USUAL_ERROR, ftol=1e-4)
    for label, constants in (("Before", start), ("After", start * numpy.exp(found.x))):
        regrets = _Timings(planner, rows[::5], sm_count).regrets(constants)
        print(f"{label}: the first plan loses {regrets.mean():.1%}, at most {regrets.max():.0%}")
    return start * numpy.exp(found.x)


def write_table(path: Path, timings: dict[str, Any], constants: Array) -> None:
    def braced(values: Array) -> str:
        return "{" + ", ".join(f"{value:.3g}" for value in values) + "}"

    # The members of GemmTuning, from its end: cuBLAS, the SIMT split, and four SIMT tiles.
    sm90, tiles, split, cublas = numpy.split(constants, [-22, -6, -4])
    simt = (
        "{" + ",\n      ".join(map(braced, tiles.reshape(4, 4))) + "},\n     " + braced(split)[1:-1]
    )
    lines = ",\n     ".join(braced(each)[1:-1] for each in numpy.array_split(sm90, 3))
    path.write_text(f"""\
// Written by tools/tune.py, from {len(timings["rows"])} shapes on an {timings["device"]}.
// tuning.h names the values.
#include "plan/gemm/tuning.h"

namespace gpuops {{

// clang-format off
const GemmTuning kH100Tuning{{
    {timings["sm_count"]},
    {{{lines}}},
    {{{simt}}},
    {braced(cublas)}}};
// clang-format on

}}  // namespace gpuops
""")
