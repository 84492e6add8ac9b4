"""The process's model loader, and the counter that the API's arguments select."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from .. import demo
from ..core.validation import MAX_THRESHOLD, validate_range
from .options import PathInput

if TYPE_CHECKING:
    from ..core.model_loader import CounterConfig, ModelLoader
    from ..counters.exemplar_counter import ExemplarCounter


@cache
def get_loader() -> "ModelLoader":
    """Return the process's loader. `get_loader.cache_clear()` releases its models."""
    from .loader import StandaloneModelLoader

    return StandaloneModelLoader()


def create_counter_config(
    detector: str,
    threshold: float,
    *,
    model: PathInput = "",
    clip_count: PathInput | None = None,
    exemplar_counter: "ExemplarCounter | None" = None,
) -> "CounterConfig | None":
    """Return the counter that the arguments select, or None for the pipeline's default."""
    from ..core.model_loader import CounterConfig

    validate_range("threshold", threshold, 0, MAX_THRESHOLD)
    if detector == "auto" and model in demo.UNET_DIRECTORIES:
        detector = "demo"
    if detector == "auto" and not (threshold or clip_count or exemplar_counter):
        return None
    density_counter = get_loader().load_density_counter(Path(clip_count)) if clip_count else None
    return CounterConfig(str(detector), threshold, density_counter=density_counter, exemplar_counter=exemplar_counter)


def validate_nouns(nouns: Sequence[str], counter_config: "CounterConfig | None", model: PathInput) -> None:
    """Load the counter ahead of the generator, so that a noun that cannot be counted fails early."""
    has_exemplar = bool(counter_config and counter_config.exemplar_counter)  # its noun is only a label
    get_loader().load_counter(counter_config, nouns, is_demo=model in demo.UNET_DIRECTORIES and not has_exemplar)
