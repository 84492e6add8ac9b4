"""The socket types, the inputs that several nodes share, and conversions to and from ComfyUI's types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import comfy.sample
import numpy as np
import torch
import torch.nn.functional as F
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from PIL import Image
from torch import Tensor

from ..core.backends.comfy.conditioning import PromptConditioning
from ..core.errors import InvalidInputError
from ..core.image_io.tensors import from_pil
from ..core.prompts.prompt import Prompt
from ..core.sampler_config import VAE_SCALE_FACTOR
from ..core.tokens.token import Token
from ..core.validation import MAX_COUNT, MAX_MASK_PIXELS, MAX_SEED

CountPromptType = io.Custom("COUNT_PROMPT")  # a CountPrompt
CountTokenType = io.Custom("COUNT_TOKEN")  # a list of Token, one per count
CounterType = io.Custom("COUNTER")  # a CounterConfig
CountEditorType = io.Custom("COUNT_EDITOR")  # an ImageEditor
CountLossType = io.Custom("COUNT_LOSS")  # a LossConfig
BoundingBoxType = io.Custom("BOUNDING_BOX")  # io.BoundingBox.Input would add a widget with a default box

DEFAULT_COUNTER_TOOLTIP = "Without it, DETR counts COCO's classes and OWLv2 any other noun."
FILE_STEM_TOOLTIP = "For Save Image's filename_prefix: 7_apples, or 7_apples_unverified if the count is not verified."


def create_schema(*, inputs: Sequence[io.Input] = (), optional: Sequence[io.Input] = (), **fields: Any) -> io.Schema:
    """Return a schema with the required `inputs`, followed by the `optional` ones."""
    for optional_input in optional:
        optional_input.optional = True
    # `has_intermediate_output` makes ComfyUI resend the UI text of a cached node.
    return io.Schema(inputs=[*inputs, *optional], category="Count Token", has_intermediate_output=True, **fields)


def create_seed_input(tooltip: str, *, control_after_generate: bool = True) -> io.Input:
    return io.Int.Input(
        "seed", default=0, min=0, max=MAX_SEED, control_after_generate=control_after_generate, tooltip=tooltip
    )


def create_editor_input() -> io.Input:
    return CountEditorType.Input("editor", tooltip="From Count Editor: a model that erases and adds by instruction.")


def create_internal_schema(**fields: Any) -> io.Schema:
    """Return the schema of a node that only graph expansions hold. It takes lists, and any input that they give it."""
    return io.Schema(category="Count Token", is_dev_only=True, is_input_list=True, accept_all_inputs=True, **fields)


def create_text_input() -> io.Input:
    tooltip = 'An ordinary prompt, such as "3 cats and 2 dogs on a sofa".'
    return io.String.Input("text", default="a photo of 7 apples", multiline=True, dynamic_prompts=True, tooltip=tooltip)


def create_override_inputs() -> list[io.Input]:
    count_tooltip = "Overrides the number in the text. 0 reads it from the text."
    return [
        io.Int.Input("count", default=0, min=0, max=MAX_COUNT, tooltip=count_tooltip),
        io.String.Input("noun", default="", tooltip="Overrides the noun in the text."),
    ]


def format_prompt_message(prompt: Prompt, raw_text: str) -> str:
    """Return what was read from `raw_text`, and the text that the overrides made of it."""
    summary = prompt.format_summary()
    return summary if prompt.text == raw_text else f'{summary}\nThe model gets "{prompt.text}".'


@dataclass(frozen=True)
class CountPrompt:
    """Count Prompt sets only `prompt`. The other fields are Count Token Inject's."""

    prompt: Prompt
    clip: Any = None
    tokens: list[Token] = field(default_factory=list)
    conditioning: Any = ()  # its other output

    def get_clip(self) -> Any:
        if self.clip is None:
            raise InvalidInputError(
                "`prompt` is from Count Prompt, which has no CLIP, and this node encodes texts itself. "
                "Take `prompt` from Count Token Inject."
            )
        return self.clip

    def to_prompt_conditioning(self) -> PromptConditioning:
        return PromptConditioning(self.clip, self.prompt.text, self.conditioning)


@dataclass(frozen=True)
class SeededNoise:
    """A NOISE for SamplerCustomAdvanced: that of `seed`, or the noise that token search optimized."""

    seed: int
    optimized_noise: Tensor | None = None  # [1, 4, H / 8, W / 8]

    def generate_noise(self, latent: dict[str, Any]) -> Tensor:
        """Token search renders only batch index 0, so the other images of a batch get the noise of `seed`."""
        samples = latent["samples"]
        batch_indices = latent.get("batch_index")
        noise = comfy.sample.prepare_noise(samples, self.seed, batch_indices)
        if self.optimized_noise is None:
            return noise
        if samples.shape[1:] != self.optimized_noise.shape[1:]:
            height, width = (VAE_SCALE_FACTOR * size for size in self.optimized_noise.shape[-2:])
            raise InvalidInputError(
                f"This noise is for a {width} x {height} image, with latents of shape "
                f"{tuple(self.optimized_noise.shape[1:])}, not {tuple(samples.shape[1:])}. Give the latent that size."
            )
        is_first = torch.tensor(range(len(noise)) if batch_indices is None else batch_indices) == 0
        return torch.where(is_first.view(-1, 1, 1, 1), self.optimized_noise.to(noise), noise)


def to_comfy_image(image: Tensor | Image.Image) -> Tensor:
    """Convert a PIL image or a tensor [1, C, H, W] to an IMAGE [1, H, W, C] on the CPU."""
    tensor = image if isinstance(image, Tensor) else from_pil(image)
    return tensor.movedim(1, -1).cpu().contiguous()


def get_image_mask(masks: Tensor, size: Sequence[int], *, index: int = 0, image_count: int = 1) -> Tensor:
    """Return the mask [H, W] of image `index` on the CPU, resized to `size`, from a MASK of 1 or `image_count`."""
    masks = masks.reshape(-1, 1, *masks.shape[-2:])
    if len(masks) not in (1, image_count):
        raise InvalidInputError(f"There are {len(masks)} masks for {image_count} images. Give one, or one per image.")
    return F.interpolate(masks[index % len(masks), None].float().cpu(), size, mode="bilinear")[0, 0].clamp(0, 1)


def draw_object_masks(
    draw_functions: Sequence[Callable[[Tensor], object]], size: Sequence[int], *, memory_advice: str
) -> Tensor | ExecutionBlocker:
    """Return a MASK with one mask [H, W] of `size` per function, which draws into it.

    With no function, the result skips the downstream nodes. Above MAX_MASK_PIXELS, it fails them with `memory_advice`.
    """
    mask_count = len(draw_functions)
    if not mask_count:
        return ExecutionBlocker(None)
    if mask_count * size[0] * size[1] > MAX_MASK_PIXELS:
        return ExecutionBlocker(f"{mask_count} masks of {size[1]} x {size[0]} would fill the memory. {memory_advice}")
    masks = torch.from_numpy(np.zeros((mask_count, *size), np.float32))  # NumPy's untouched zeros take no memory
    for draw_mask, mask in zip(draw_functions, masks, strict=True):
        draw_mask(mask)
    return masks
