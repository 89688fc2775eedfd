"""Fits the constants to timings, and writes them as C++."""

from pathlib import Path
from typing import Any

import numpy
from scipy.optimize import least_squares

from .model import CUBLAS, Array, Planner

# Ranking a shape's plans matters more than the time itself, which only chooses between kernels.
_RANKING_WEIGHT = 2
# cuBLAS's time is bounded from below, so predicting too much weighs this many times more.
_BOUND_WEIGHT = 8
# Keeps a constant that the timings say little about near its present value.
_PULL = 0.05
# Errors beyond this count linearly, so that a few odd shapes cannot bend the fit.
_USUAL_ERROR = 0.05


def _compare(planner: Planner, timings: dict[str, Any], constants: Array) -> Any:
    """For each shape: the measured and predicted times of our plans, and those of cuBLAS."""
    for row in timings["rows"]:
        plans = planner.predict(row["product"], timings["sm_count"], constants)
        both = numpy.array([row["times"], plans[:, -1]], dtype=float)
        yield (
            both[:, ~numpy.isnan(both[0]) & (plans[:, 0] != CUBLAS)],
            both[:, plans[:, 0] == CUBLAS],
        )


def _errors(planner: Planner, timings: dict[str, Any], constants: Array) -> Array:
    errors = []
    for (measured, predicted), cublas in _compare(planner, timings, constants):
        # Only the plans that could be chosen need be right.
        weights = (measured.min() / measured) ** 2
        error, bound = numpy.log(predicted / measured), numpy.log(cublas[1] / cublas[0])
        mean = (error * weights).sum() / weights.sum()
        errors += [[mean], _RANKING_WEIGHT * weights * (error - mean)]
        errors += [bound * numpy.where(bound > 0, 1, 1 / _BOUND_WEIGHT)]
    return numpy.concatenate(errors)


def _report(label: str, planner: Planner, timings: dict[str, Any], constants: Array) -> None:
    for name, kind in (("tensor cores", True), ("SIMT", False)):
        rows = [row for row in timings["rows"] if row["product"][0] == kind]
        found = [ours for ours, _ in _compare(planner, timings | {"rows": rows}, constants)]
        regret = numpy.mean([each[0, each[1].argmin()] / each[0].min() - 1 for each in found])
        print(f"{label}, {name}: the plan ranked first is {regret:.1%} slower than the best")


def fit(planner: Planner, timings: dict[str, Any]) -> Array:
    """Every fifth shape is left out of the fit, and judges it."""
    start, rows = planner.present_constants, timings["rows"]
    fitted = timings | {"rows": [row for i, row in enumerate(rows) if i % 5]}

    def residuals(logs: Array) -> Array:
        return numpy.concatenate([_errors(planner, fitted, start * numpy.exp(logs)), _PULL * logs])

    found = least_squares(residuals, 0 * start, loss="soft_l1", f_scale=_USUAL_ERROR, ftol=1e-4)
    for label, constants in (("before", start), ("after", start * numpy.exp(found.x))):
        _report(label, planner, timings | {"rows": rows[::5]}, constants)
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
