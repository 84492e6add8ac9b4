"""Runs the benchmark that the options name, and formats its rows as a table."""

from argparse import Namespace
from collections.abc import Sequence

from ...core.device import get_rank
from ...core.model_loader import ModelLoader
from . import counters, counts, domains, fix, replay, speed
from .harness import BenchmarkContext, Record

BENCHMARKS = {
    "counts": counts.run_counts_benchmark,
    "domains": domains.run_domains_benchmark,
    "counters": counters.run_counters_benchmark,
    "collages": counters.run_collages_benchmark,
    "fix": fix.run_fix_benchmark,
    "replay": replay.run_replay_benchmark,
    "speed": speed.run_speed_benchmark,
    "stages": speed.run_stages_benchmark,
}


def run_benchmark(options: Namespace, loader: ModelLoader) -> tuple[Record, str]:
    """Return the JSON data and the text. Under `torchrun`, both are empty on every rank but 0."""
    data = BENCHMARKS[options.benchmark](BenchmarkContext(options, loader))
    paths = [data[key] for key in ("chart", "contact_sheet", "directory") if key in data]
    return ({}, "") if get_rank() else (data, "\n".join([_format_table(data["rows"]), *paths]))


def _format_table(rows: Sequence[Record]) -> str:
    """Return the scalar fields of `rows` in aligned columns."""
    keys = [key for key in rows[0] if any(isinstance(row.get(key), str | int | float) for row in rows)]
    lines = [keys, *([_format_cell(row.get(key)) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return "-" if value is None else str(value)
