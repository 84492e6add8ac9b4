"""The commands' options. Their defaults are the pipelines'."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..api.models import create_counter_config
from ..api.options import MASKLESS_LAYOUTS, OPTIONAL_STRATEGIES
from ..core.errors import InvalidInputError
from ..core.pipelines import configs
from ..core.pipelines.configs import CountSamplerConfig, EditConfig, TokenSearchConfig, TrainingConfig
from ..core.prompts.lists import parse_box
from ..core.sampler_config import DIFFUSERS_SCHEDULERS, SamplerConfig
from .annotations import DATASET_ENCODERS

if TYPE_CHECKING:
    from ..core.model_loader import LossConfig

DEFAULT_OUTPUT_DIRECTORY = Path("out")
# The options by the names of their API parameters.
MASK_OPTIONS = {"keep": "--keep", "add_in": "--add-in", "erase_mask": "--erase-mask"}
ARRANGE_OPTIONS = {
    "objects": "--objects",
    "object_mask": "--object-mask",
    "background": "--background",
    "background_color": "--background-color",
    "variation": "--no-variation",
    "strength": "--strength",
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidInputError(f"{message} (see {self.prog} --help)")


def create_parser() -> tuple[ArgumentParser, Any]:
    """Return the parser of every command but `bench`, and its subparsers."""
    parser = _Parser(prog="count-token", description="The number of objects that the prompt asks for.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    _add_generate_command(subparsers)
    _add_count_command(subparsers)
    _add_fix_command(subparsers)
    _add_train_command(subparsers)
    return parser, subparsers


def _add_generate_command(subparsers: Any) -> None:
    parser = add_command(subparsers, "generate", "an image with the prompt's count, and its token if there is one")
    parser.add_argument("prompt")
    methods = (*configs.TOKEN_METHODS, "arrange", "sampler")
    parser.add_argument("--method", choices=methods, default=TokenSearchConfig.method)
    add_sampler_arguments(parser)
    parser.add_argument(
        "--without", nargs="+", choices=OPTIONAL_STRATEGIES, default=(), help="strategies that sampler must not use"
    )
    parser.add_argument("--layout", choices=MASKLESS_LAYOUTS, default=MASKLESS_LAYOUTS[0], help="for arrange")
    budgets = f"forward passes ({TokenSearchConfig.budget}), or renders for sampler ({CountSamplerConfig.budget})"
    parser.add_argument("--budget", type=int, help=f"{budgets} and arrange")
    parser.add_argument("--new-seeds", action="store_true", help="allow other seeds, which change the composition")
    parser.add_argument("--token", type=Path, metavar="FILE", help="a saved token to start from")
    parser.add_argument("--count", type=int, default=0, help="overrides the prompt's count")
    parser.add_argument("--noun", default="", help="overrides the prompt's noun")
    parser.add_argument("--dry-run", action="store_true", help="only parse the prompt")
    parser.set_defaults(model="")  # the demo, unless --objects is given
    group = parser.add_argument_group("options of --method arrange")
    group.add_argument("--objects", type=Path, metavar="IMAGE", help="the object to repeat; then no model is needed")
    group.add_argument("--object-mask", type=Path, metavar="MASK", help="marks that object; rough strokes are refined")
    group.add_argument("--background", type=Path, metavar="IMAGE")
    group.add_argument("--background-color", metavar="COLOR", help='transparent, a name such as white, or "#ffe8c0"')
    group.add_argument("--no-variation", dest="variation", action="store_false", default=None, help="identical copies")
    strength_help = f"the noise of the first resampling (default: {EditConfig.strength}); 0 resamples nothing"
    group.add_argument("--strength", type=float, help=strength_help)


def _add_count_command(subparsers: Any) -> None:
    parser = add_command(subparsers, "count", "count the objects in images", model="")
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE_OR_DIRECTORY")
    parser.add_argument("--noun", default="", help='apples, "red apples, oranges", or "3 cats and 2 dogs"')
    _add_exemplar_argument(parser, "count what resembles this box of the first image")
    parser.add_argument("--expect", type=int, metavar="N", help="exit with 3 unless every image is verified at N")
    parser.add_argument("--overlay", type=Path, metavar="DIRECTORY", help="save numbered boxes and doubted regions")
    parser.add_argument("--export", choices=DATASET_ENCODERS, help="save the images and boxes as a dataset in --out")
    parser.add_argument(
        "--out", type=Path, metavar="DIRECTORY", help=f"for --export (default: {DEFAULT_OUTPUT_DIRECTORY})"
    )


def _add_fix_command(subparsers: Any) -> None:
    parser = add_command(subparsers, "fix", "erase or copy objects until images have the target count", model="")
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE_OR_DIRECTORY")
    parser.add_argument("--noun", default="", help='apples, or with target counts, "3 cats and 2 dogs"')
    parser.add_argument("--count", type=int, metavar="N", help="the target count")
    _add_exemplar_argument(parser, "the objects resemble the one in this box of the first image")
    boxes_help = (
        "every object's box, in place of the counter's: [[X,Y,W,H], ...] or the corrected output of count --json"
    )
    parser.add_argument("--boxes", metavar="JSON", help=f"{boxes_help}, inline or as a file")
    parser.add_argument("--erase", default="", metavar="NUMBERS", help='numbered objects to erase first: "2,5-7"')
    parser.add_argument("--erase-mask", type=Path, metavar="MASK", help="any stroke on an object erases it first")
    keep_help = "no pixel changes under it; a mask is white on black, or has alpha as a mask editor saves it"
    parser.add_argument("--keep", type=Path, metavar="MASK", help=keep_help)
    parser.add_argument("--add-in", type=Path, metavar="MASK", help="copies go inside it")
    parser.add_argument("--extend", action="store_true", help="widen an image that has no room for a copy")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="what the image shows, for the model")
    add_resampling_arguments(parser)


def _add_exemplar_argument(parser: ArgumentParser, summary: str) -> None:
    help_text = f"{summary}; repeat it for several examples"
    parser.add_argument("--like", action="append", default=[], metavar="X,Y,W,H", help=help_text)


def _add_train_command(subparsers: Any) -> None:
    parser = add_command(subparsers, "train", "tokens to reuse across seeds, styles and nouns")
    parser.add_argument("prompt")
    styles = configs.DEFAULT_STYLES
    parser.add_argument("--styles", nargs="*", default=styles, help=f"two or more (default: {' '.join(styles)})")
    parser.add_argument("--nouns", nargs="*", default=(), help="nouns to train on (default: the prompt's)")
    parser.add_argument("--counts", nargs="*", default=(), help="a set of tokens, such as 1-25 (default: the prompt's)")
    parser.add_argument("--method", choices=configs.TRAINING_METHODS, default=TrainingConfig.method)
    parser.add_argument("--budget", type=int, default=TrainingConfig.budget, help="renders per token")


def add_command(subparsers: Any, name: str, summary: str, model: str = "demo") -> ArgumentParser:
    """Add a command with the counter's options and, if it has a default `model`, the generator's."""
    parser = subparsers.add_parser(name, help=summary, description=summary)
    parser.set_defaults(model=model, width=0, height=0, steps=0, cfg=None, negative="", sampler="")
    parser.set_defaults(clip_count=None, semantic_weight=0.0)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    detectors = (
        "auto, detr, clip (any noun: DETR's boxes, named by CLIP and completed by DINOv2), owlv2, rt-detr, yolos, "
        "demo, a hub id, a directory or a YOLO .pt"
    )
    parser.add_argument("--detector", default="auto", help=detectors)
    parser.add_argument("--threshold", type=float, default=0.0, help="the score that counts (default: the detector's)")
    if model:
        parser.add_argument("--model", default=model, help="demo, demo-base, a hub id, a directory or a checkpoint")
        parser.add_argument("--width", type=int, default=0, help="default: 1024 for SDXL, 512 for SDXL-Turbo")
        parser.add_argument("--height", type=int, default=0)
        parser.add_argument("--steps", type=int, default=0, help="sampling steps (default: the model's)")
        parser.add_argument("--clip-count", type=Path, metavar="FILE", help="CLIP-Count's checkpoint, for guidance")
        parser.add_argument("--semantic-weight", type=float, default=0.0, help="of the CLIP penalty (IoCo uses 5)")
        add_output_arguments(parser)
    return parser


def add_output_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=DEFAULT_OUTPUT_DIRECTORY, metavar="DIRECTORY")


def add_sampler_arguments(parser: ArgumentParser) -> None:
    _add_guidance_arguments(parser)
    parser.add_argument("--sampler", choices=DIFFUSERS_SCHEDULERS, default="", help="default: the model's")


def add_resampling_arguments(parser: ArgumentParser) -> None:
    """Add the options of a command whose model is optional."""
    parser.add_argument(
        "--model", default="", help="to resample with: demo-base, a hub id, a directory or a checkpoint"
    )
    parser.add_argument("--steps", type=int, default=0, help="sampling steps (default: the model's)")
    _add_guidance_arguments(parser)
    add_output_arguments(parser)


def _add_guidance_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cfg", type=float, help="default: the model's, or 1 in up to 8 steps")
    parser.add_argument("--negative", default="", metavar="TEXT", help="a negative prompt")


def parse_exemplar_boxes(options: Namespace) -> list[list[float]]:
    return [parse_box(text) for text in options.like if text]


def get_sampler_config(options: Namespace) -> SamplerConfig:
    fields = ("width", "height", "steps", "cfg", "negative", "sampler")
    return SamplerConfig(**{field: getattr(options, field) for field in fields})


def get_model_arguments(options: Namespace) -> dict[str, Any]:
    arguments = {name: getattr(options, name) for name in ("model", "seed", "detector", "threshold")}
    return arguments | {"sampler_config": get_sampler_config(options)}


def get_loss_config(options: Namespace) -> "LossConfig":
    from ..core.model_loader import LossConfig

    counter_config = create_counter_config(
        options.detector, options.threshold, model=options.model, clip_count=options.clip_count
    )
    return LossConfig(counter_config, options.semantic_weight)
