"""Count Token: generate, fix and count images so that they hold the requested number of objects.

The names in `__all__` are the public API (docs/python-api.md). Each loads on first use, so importing is fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.counting import count_objects, load_exemplar
    from .api.editing import arrange_objects, fix_count
    from .api.export import save_result, save_tokens
    from .api.generation import generate_image, train_tokens
    from .core.errors import DownloadError, InvalidInputError, ModelLoadError
    from .core.prompts.parser import parse_prompt
    from .core.results import PipelineResult, ProgressEvent
    from .core.sampler_config import SamplerConfig
    from .counters.types import CountResult, CountStatus, Detections, ImageCounts, MaskLogits

__all__ = [
    "CountResult",
    "CountStatus",
    "Detections",
    "DownloadError",
    "ImageCounts",
    "InvalidInputError",
    "MaskLogits",
    "ModelLoadError",
    "PipelineResult",
    "ProgressEvent",
    "SamplerConfig",
    "arrange_objects",
    "count_objects",
    "fix_count",
    "generate_image",
    "load_exemplar",
    "parse_prompt",
    "save_result",
    "save_tokens",
    "train_tokens",
]

WEB_DIRECTORY = "web"
# Those that import torch come last, so that the other names load without it.
_API_MODULES = (
    ".core.errors",
    ".core.prompts.parser",
    ".api.counting",
    ".api.editing",
    ".api.generation",
    ".counters.types",
    ".core.results",
    ".api.export",
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(module_name, __name__) for module_name in _API_MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


async def comfy_entrypoint() -> Any:
    """Return the extension through which ComfyUI registers the nodes."""
    from .nodes.extension import CountTokenExtension

    return CountTokenExtension()
