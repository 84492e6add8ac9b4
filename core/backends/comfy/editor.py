"""The ImageEditor for a MODEL that takes a reference image. It encodes with the nodes of ComfyUI's templates."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from comfy.sampler_helpers import convert_cond
from torch import Tensor

import nodes as comfy_nodes

from ...errors import EditError, InvalidInputError
from ...image_io.tensors import flatten_alpha, resize_image
from .backend import ComfyBackend
from .concat_inputs import get_concat_input
from .conditioning import Entries, copy_guider, remove_positional_inputs
from .models import get_model_name

REFERENCE_KEY = "reference_latents"
INHERITED_KEYS = "guidance", "reference_latents_method"  # from the user's positive conditioning
EDIT_MODEL_NAME = re.compile(r"(?<![a-z])(edit|kontext)(?![a-z])")


@dataclass(frozen=True)
class EditFamily:
    node_id: str = ""  # the text encoder that takes the image too; empty for CLIP Text Encode with Reference Latent
    image_input: str = "images"  # that node's; "images" is a growing group of inputs
    node_inputs: Mapping[str, Any] = field(default_factory=dict)
    conditioning_values: Mapping[str, Any] = field(default_factory=dict)
    is_always_editor: bool = False  # otherwise text-to-image checkpoints have the same architecture


# By the exact class in comfy/supported_models.py. The values are those of the family's editing template.
EDIT_FAMILIES = {
    "Flux": EditFamily(conditioning_values={"guidance": 2.5}),  # Kontext
    "Flux2": EditFamily(conditioning_values={"guidance": 4.0}, is_always_editor=True),
    "Flux3": EditFamily(is_always_editor=True),
    "Ideogram46": EditFamily(is_always_editor=True),
    "Omnigen2": EditFamily(is_always_editor=True),
    "QwenImage": EditFamily("TextEncodeQwenImageEditPlus", "image1"),
    "QwenImage21": EditFamily(
        "TextEncodeQwenImage21", node_inputs={"negative_prompt": "", "resolution": 0}, is_always_editor=True
    ),
    "MiniMaxH3Image": EditFamily(
        "MiniMaxH3ImageConditioning", node_inputs={"width": 0, "height": 0}, is_always_editor=True
    ),
    "MiniMaxH3": EditFamily("PH3ImageConditioning", node_inputs={"width": 0, "height": 0}),  # with P-H3's LoRA
    "MOSSImage": EditFamily("TextEncodeMOSSImageEdit", node_inputs={"edit_format": "Moss-Image-Edit"}),
    "LongCatImage": EditFamily("TextEncodeQwenImageEdit", "image", conditioning_values={INHERITED_KEYS[1]: "index"}),
    "Boogu": EditFamily("TextEncodeBooguEdit", node_inputs={"negative_prompt": ""}),
    "Fibo2": EditFamily("TextEncodeFibo2"),
    "JoyImage": EditFamily("TextEncodeJoyImageEdit"),
    "MageFlow": EditFamily("TextEncodeMageFlowEdit"),
    "MingImage": EditFamily("TextEncodeMingImageEdit"),
}


def _get_family_name(model: Any) -> str:
    return type(model.model.model_config).__name__


def _find_edit_family(model: Any) -> EditFamily | None:
    return None if get_concat_input(model) else EDIT_FAMILIES.get(_get_family_name(model))


def is_known_editor(guider: Any) -> bool:
    """Return whether the model of `guider` certainly edits by instruction.

    Weights do not tell Kontext from Flux.1, and style and control LoRAs take references too. So such a family needs
    both a reference in the positive conditioning and a file name that says so.
    """
    model = guider.model_patcher
    if (family := _find_edit_family(model)) is None:
        return False
    has_reference = any(REFERENCE_KEY in entry for entry in guider.original_conds["positive"])
    return family.is_always_editor or (has_reference and bool(EDIT_MODEL_NAME.search(get_model_name(model).lower())))


class ComfyEditor:
    """Edits with the model, guider, sampler and schedule of `backend`."""

    def __init__(self, backend: ComfyBackend, clip: Any) -> None:
        """`clip` may be set later, before the first edit."""
        if (family := _find_edit_family(backend.model)) is None:
            model_type = "an inpainting or control model" if get_concat_input(backend.model) else ""
            raise InvalidInputError(
                f"`model` is {model_type or _get_family_name(backend.model)}, which Count Editor cannot instruct. "
                "Connect an edit model such as Qwen-Image 2.1, Qwen-Image-Edit, Flux.2 or Flux Kontext. "
                "Any other model can resample edits as Fix Count's `model`."
            )
        self.clip = clip
        self.resolution = backend.resolution
        self._backend = backend
        self._family = family

    def generate_edits(self, instruction: str, image: Tensor, *, seed: int) -> Iterator[Tensor]:
        if self.clip is None:
            raise EditError("its text encoder is not connected")
        backend = self._backend
        scale = self.resolution / math.sqrt(math.prod(image.shape[-2:])) / backend.size_multiple
        height, width = (backend.size_multiple * max(2, round(length * scale)) for length in image.shape[-2:])
        positive, negative, samples = self._encode_inputs(instruction, resize_image(image, (height, width)))
        user_values: dict[str, Any] = next(iter(backend.guider.original_conds["positive"]), {})
        values = {**self._family.conditioning_values}
        values |= {key: user_values[key] for key in INHERITED_KEYS if key in user_values}
        entries_by_name = {
            name: [entry | values for entry in (positive if name == "positive" else negative)]
            for name in backend.guider.original_conds
        }
        guider = copy_guider(remove_positional_inputs(backend.guider), entries_by_name)
        for offset in itertools.count():
            yield flatten_alpha(backend.generate_image(guider, samples, seed + offset))

    def _encode_inputs(self, instruction: str, image: Tensor) -> tuple[Entries, Entries, Any]:
        """Return the positive and negative entries, and an empty latent of the reference's size.

        At any other size the model shifts and rescales its output.
        """
        if not self._family.node_id:
            reference = self._backend.encode_image(image)
            positive, negative = (
                [entry | {REFERENCE_KEY: [reference]} for entry in self._encode_text(text)]
                for text in (instruction, "")
            )
            return positive, negative, torch.zeros_like(reference)
        outputs = self._run_encoder_node(instruction, image)
        positive, *negatives = (convert_cond(output) for output in outputs if isinstance(output, list))
        negative = negatives[0] if negatives else convert_cond(self._run_encoder_node("", image)[0])
        if isinstance(outputs[-1], dict):
            return positive, negative, outputs[-1]["samples"]
        return positive, negative, torch.zeros_like(positive[0][REFERENCE_KEY][0])

    def _encode_text(self, text: str) -> Entries:
        return convert_cond(self.clip.encode_from_tokens_scheduled(self.clip.tokenize(text)))

    def _run_encoder_node(self, text: str, image: Tensor) -> tuple[Any, ...]:
        family = self._family
        pixels = image.movedim(1, -1)
        inputs = {family.image_input: {"image_1": pixels} if family.image_input == "images" else pixels}
        node_class = comfy_nodes.NODE_CLASS_MAPPINGS[family.node_id]
        return node_class.execute(
            clip=self.clip, vae=self._backend.vae, prompt=text, **inputs, **family.node_inputs
        ).args
