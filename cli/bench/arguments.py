"""The options of `count-token bench`."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from typing import Any

from ...core.pipelines.configs import IocoConfig, TokenSearchConfig
from ..arguments import add_command, add_output_arguments, add_resampling_arguments, add_sampler_arguments

DEFAULT_METHODS = ("plain", "retype", "best-seed", "paper", "paper-static", "exact")
RANDOM_MODEL = "random-sdxl"


def add_benchmark_parsers(subparsers: Any) -> None:
    bench_parser = subparsers.add_parser("bench", help="measure accuracy and speed")
    add_benchmark = partial(add_command, bench_parser.add_subparsers(dest="benchmark", required=True))

    parser = add_benchmark("counts", "every search method on the same cases")
    _add_cases_argument(parser, "default: the full suite")
    _add_evaluator_argument(parser)
    suites = ("demo", "pairs", "many", "coco", "fsc147")
    parser.add_argument("--suite", choices=suites, help="default: demo for the demo model, or else coco")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="GenEval or CoCoCount JSON, CSV or text")
    methods = (*DEFAULT_METHODS, "arrange", "sampler")
    parser.add_argument("--methods", nargs="+", choices=methods, default=DEFAULT_METHODS)
    parser.add_argument("--budget", type=int, default=TokenSearchConfig.budget, help="not for arrange or sampler")
    add_sampler_arguments(parser)
    parser.add_argument("--paper-rate", type=float, default=IocoConfig.learning_rate)
    parser.add_argument("--paper-place", choices=("before", "number", "after"), default=IocoConfig.slot_position)

    parser = add_benchmark("domains", "tokens reused in an unseen style and on unseen nouns")
    _add_cases_argument(parser, "default: the full suite")
    _add_evaluator_argument(parser)

    parser = add_benchmark("counters", "the counter on labeled images", model="")
    _add_dataset_arguments(parser, "file, noun and count")
    _add_cases_argument(parser, "default: every image")
    parser.add_argument("--masks", type=Path, nargs="+", default=[], metavar="FILE", help="COCO's instances JSON")

    parser = add_benchmark("fix", "edits of labeled images, or else of generated ones", model="")
    _add_dataset_arguments(parser, "file, noun and count", nargs="?")
    _add_cases_argument(parser, "default: every image, or 100 generated ones")
    _add_evaluator_argument(parser)
    add_resampling_arguments(parser)

    parser = add_benchmark("replay", "Count Sampler's search on a generator's labeled images", model="")
    _add_dataset_arguments(parser, "file, noun, requested and count")
    _add_cases_argument(parser, "default: every unambiguous row")
    add_output_arguments(parser)

    parser = add_benchmark("collages", "the counter on collages of cut-outs", model="")
    parser.add_argument("directory", type=Path, help="with a directory of transparent PNG files for each noun")
    _add_cases_argument(parser, "default: 100", default=100)
    add_output_arguments(parser)

    parser = add_benchmark("speed", "a gradient step and a forward pass against IoCo's code", model=RANDOM_MODEL)
    _add_cases_argument(parser, "timed repeats, after one to warm up", default=2)

    parser = add_benchmark("stages", "the time of each stage of Count Sampler", model=RANDOM_MODEL)
    parser.add_argument("image", type=Path, help="replaces the model's output; the target is one object fewer")
    parser.add_argument("--noun", required=True)
    add_sampler_arguments(parser)


def _add_cases_argument(parser: ArgumentParser, help_text: str, default: int = 0) -> None:
    parser.add_argument("--cases", type=int, default=default, metavar="K", help=help_text)


def _add_evaluator_argument(parser: ArgumentParser) -> None:
    help_text = "the detector that scores the results (default: the demo's evaluator, or else yolos)"
    parser.add_argument("--judge", dest="evaluator", default="auto", help=help_text)


def _add_dataset_arguments(parser: ArgumentParser, columns: str, **directory_options: Any) -> None:
    parser.add_argument("directory", type=Path, **directory_options)
    parser.add_argument("--labels", type=Path, metavar="CSV", help=f"with {columns} (default: labels.csv there)")
