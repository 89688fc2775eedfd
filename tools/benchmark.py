"""Times the operators beside the fastest way in plain PyTorch. docs/performance.md has the method.

python tools/benchmark.py                      every named row, on the best device
python tools/benchmark.py gather 'matmul m1'   rows whose names contain one of these
python tools/benchmark.py --suite copy-sweep   seeded random shapes
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import machine, report, suites, timing


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="keep the rows whose names contain one of these")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=machine.best_device())
    parser.add_argument("--suite", choices=suites.NAMES, default="rows")
    parser.add_argument("--seed", type=int, default=0, help="of a sweep")
    parser.add_argument("--count", type=int, default=200, help="shapes in a sweep")
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile (slow)")
    parser.add_argument("--brief", action="store_true", help="print only the times")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--chart", type=Path, help="draw the ratios into this image")
    options = parser.parse_args()
    if options.device == "cuda" and machine.best_device() != "cuda":
        parser.error("torch sees no CUDA GPU")
    return options


def main() -> None:
    options = parse_options()
    cases = [
        (name, make)
        for name, make in suites.cases(options.suite, options.device, options.seed, options.count)
        if not options.names or any(wanted in name for wanted in options.names)
    ]
    if not cases:
        sys.exit(f"No row of suite {options.suite!r} on {options.device} matches {options.names}")
    timer = timing.Timer(options.device, options.compiled)
    setting = machine.describe(options.device) | {"copy GB/s": round(timer.bytes_per_us / 1e3, 1)}
    stream = sys.stderr if options.json else sys.stdout
    table = report.Table(stream, setting, [name for name, _ in cases], options.brief)
    results = [table.add(timer.measure(name, make())) for name, make in cases]
    table.finish(results)
    if options.json:
        print(json.dumps({"setting": setting, "rows": [each.as_json() for each in results]}))
    if options.chart:
        report.draw_chart(results, setting, options.chart)


if __name__ == "__main__":
    main()
