"""Results as a table and as a chart. A ratio is the best peer's time over ours."""

import itertools
import statistics
from pathlib import Path
from typing import Any, TextIO

from .timing import OURS, Result

_OURS_COMPILED = f"{OURS} compiled"


def best_peer(times: dict[str, float], compiled: bool = True) -> tuple[str, float]:
    """A model that we also run compiled has a row of its own for that."""
    compiled = compiled and _OURS_COMPILED not in times
    peers = {
        key: time
        for key, time in times.items()
        if not key.startswith(OURS) and (compiled or key != "compiled")
    }
    return min(peers.items(), key=lambda item: item[1])


def ratio(times: dict[str, float], compiled: bool = True) -> float:
    return best_peer(times, compiled)[1] / times[OURS]


def _columns(times: dict[str, float]) -> str:
    peer, time = best_peer(times)
    return f"{times[OURS]:9.1f} {time:9.1f} {peer:15} {ratio(times):6.2f}"


class Table:
    def __init__(
        self, stream: TextIO, setting: dict[str, Any], names: list[str], brief: bool
    ) -> None:
        self.stream, self.brief, self.has_heading = stream, brief, False
        self.width = max(map(len, names)) + 2
        self._print(", ".join(f"{key} {value}" for key, value in setting.items()))

    def add(self, result: Result) -> Result:
        if not self.has_heading:
            kinds = ["call us", "graph us"] if result.graphs else ["call us"]
            times = "".join(f"{kind:>9} {'peer us':>9} {'peer':15} {'ratio':>6}" for kind in kinds)
            self._print_row("", times, f"{'floor us':>8} {'TFLOP/s':>7} {'+MB':>7}  kernels")
            self.has_heading = True
        times = "".join(_columns(each) for each in (result.calls, result.graphs) if each)
        times += " (handed to ATen)" * (self.brief and result.is_handed_over)
        rate = 2e-6 * result.products / (result.graphs or result.calls)[OURS]
        kernels = "handed to ATen" if result.kernels == ["aten"] else " ".join(result.kernels)
        megabytes = {key: count / 1e6 for key, count in result.extra_bytes.items()}
        details = f"{result.floor:8.1f} {f'{rate:.3g}' if rate else '':>7} {megabytes[OURS]:7.1f}"
        kernels += "".join(
            f"; {key} keeps {count / 1e6:.0f} MB" for key, count in result.kept_bytes.items()
        )
        self._print_row(result.name, times, f"{details}  {kernels}")
        if _OURS_COMPILED in result.calls:
            pair = {OURS: result.calls[_OURS_COMPILED], "compiled": result.calls["compiled"]}
            self._print_row("  both compiled", _columns(pair), "")
        for key in megabytes if len(megabytes) > 1 and not self.brief else []:
            self._print_row(
                f"  {key}", f"{result.calls[key]:9.1f}", f"peak {megabytes[key]:.0f} MB"
            )
        return result

    def _print_row(self, name: str, times: str, details: str) -> None:
        self._print(f"{name:{self.width}}{times}" + ("" if self.brief else f" {details}"))

    def finish(self, results: list[Result]) -> None:
        groups = dict.fromkeys(each.group for each in results)
        for kind, group in itertools.product(("calls", "graphs"), groups):
            # A class is judged whole, since it shows what its setting gives a user.
            own = [
                each
                for each in results
                if each.group == group and (group or not each.is_handed_over)
            ]
            if ratios := [ratio(getattr(each, kind)) for each in own if getattr(each, kind)]:
                mean = statistics.geometric_mean(ratios)
                self._print(
                    f"{group or 'Our kernels'} in {kind}: {mean:.2f}x the peer "
                    f"(geometric mean of {len(ratios)}), least {min(ratios):.2f}x, "
                    f"{sum(each < 1 / 1.1 for each in ratios)} more than 10% slower"
                )

    def _print(self, line: str) -> None:
        print(line, file=self.stream, flush=True)


def _against_pytorch(result: Result) -> dict[str, float]:
    """Times in a graph, unless the best eager peer cannot be captured."""
    is_captured = best_peer(result.calls, compiled=False)[0] in result.graphs
    times = result.graphs if is_captured else result.calls
    return {key: time for key, time in times.items() if key != "composed"}


def draw_chart(results: list[Result], setting: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    times = [_against_pytorch(each) for each in results]
    eager = [ratio(each, compiled=False) for each in times]
    names = [each.name + " (ATen)" * each.is_handed_over for each in results]
    colours = ["#3b7dd8" if each >= 1 else "#d8643b" for each in eager]
    axes.barh(names, [each - 1 for each in eager], left=1, color=colours, label="against eager")
    compiled = [
        (each["compiled"] / each[OURS], i) for i, each in enumerate(times) if "compiled" in each
    ]
    if compiled:
        ratios, rows = zip(*compiled, strict=True)
        axes.scatter(ratios, rows, c="black", s=12, zorder=2, label="against torch.compile")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(ylim=(len(results) - 0.4, -0.6), xlabel="PyTorch's time over ours")
    axes.set_title(f"{setting['device']}, torch {setting['torch']}")
    axes.tick_params(axis="y", labelsize=8)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)
