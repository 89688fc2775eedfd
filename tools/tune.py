"""Fits the timing models of matmul to this GPU, and writes their table.

python tools/tune.py                      measures, fits and writes
python tools/tune.py --timings times.json keeps the timings there, or fits those that it holds

It needs SciPy and a C++ compiler. docs/architecture.md has the method.
"""

import argparse
import json
from pathlib import Path

from tuning import fit, measure, model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--count", type=int, default=600, help="shapes for each kernel")
    parser.add_argument("--timings", type=Path, help="a JSON file to fill, or to read if it exists")
    parser.add_argument("--table", type=Path, default=model.SOURCES / "plan/gemm/h100_tuning.cpp")
    options = parser.parse_args()

    planner = model.Planner()
    if options.timings and options.timings.exists():
        timings = json.loads(options.timings.read_text())
    else:
        timings = measure.time_every_plan(planner, options.count)
        if options.timings:
            options.timings.write_text(json.dumps(timings))
    fit.write_table(options.table, timings, fit.fit(planner, timings))


if __name__ == "__main__":
    main()
