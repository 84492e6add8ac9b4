"""The image that some models take as extra input channels: Fill's masked context, or Canny's and Depth's control."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import comfy.lora
import comfy.model_base
import torch
from torch import Tensor

from ...errors import InvalidInputError
from .conditioning import copy_guider

IMAGE_KEY = "concat_latent_image"
MASK_KEY = "concat_mask"
MASKED_PIXEL_VALUE = 0.5  # as in InpaintModelConditioning
FLUX_INPUT_WEIGHT = "diffusion_model.img_in.weight"


class ConcatInput(Enum):
    MASKED_IMAGE = auto()  # Flux Fill, and the inpainting models of SD and SDXL
    CONTROL_IMAGE = auto()  # Flux Canny and Depth, and InstructPix2Pix


def get_concat_input(model: Any) -> ConcatInput | None:
    """Return what MODEL requires in its extra input channels."""
    base_model = model.model
    if "masked_image" in base_model.concat_keys:
        return ConcatInput.MASKED_IMAGE
    if isinstance(base_model, comfy.model_base.IP2P):
        return ConcatInput.CONTROL_IMAGE
    if type(base_model) is not comfy.model_base.Flux:
        return None
    # Canny and Depth also come as LoRAs, which widen the input layer when the model loads.
    config = base_model.model_config.unet_config
    patch_area = config["patch_size"] ** 2
    weight = torch.empty(config["hidden_size"], config["in_channels"] * patch_area, device="meta")
    input_width = comfy.lora.calculate_shape(model.patches.get(FLUX_INPUT_WEIGHT, []), weight, FLUX_INPUT_WEIGHT)[1]
    latent_width = config["out_channels"] * patch_area
    if input_width <= latent_width:
        return None
    return ConcatInput.CONTROL_IMAGE if input_width <= 2 * latent_width else ConcatInput.MASKED_IMAGE


def validate_control_image(guider: Any) -> None:
    """Reject a model that requires a control image, if the positive conditioning has none."""
    is_required = get_concat_input(guider.model_patcher) is ConcatInput.CONTROL_IMAGE
    if is_required and not any(IMAGE_KEY in entry for entry in guider.original_conds["positive"]):
        raise InvalidInputError(
            "`model` requires a control image, such as edges or depth, and `positive` has none. "
            "Connect `positive` from InstructPixToPixConditioning, or use a text-to-image or Fill model."
        )


def remove_masked_image(guider: Any) -> Any:
    """Return `guider` without the user's inpainting context, which `set_concat_inputs` replaces for every edit."""
    if get_concat_input(guider.model_patcher) is not ConcatInput.MASKED_IMAGE:
        return guider
    conditioning = {
        name: [{key: value for key, value in entry.items() if key not in (IMAGE_KEY, MASK_KEY)} for entry in entries]
        for name, entries in guider.original_conds.items()
    }
    return copy_guider(guider, conditioning)


def set_concat_inputs(
    guider: Any, user_guider: Any, *, image: Tensor, mask: Tensor | None, encode_image: Callable[[Tensor], Tensor]
) -> Any:
    """Return `guider` with the extra input channels for resampling `image` [1, 3, H, W] where `mask` [H, W] is 1.

    An edit keeps the control image of `user_guider`. Without `mask` the layout is new, so the control image is black.
    """
    concat_input = get_concat_input(guider.model_patcher)
    if concat_input is None:
        return guider
    values_by_name: dict[str, dict[str, Tensor]]
    if concat_input is ConcatInput.MASKED_IMAGE:
        mask = torch.ones(image.shape[-2:]) if mask is None else mask
        masked_latent = encode_image(image.masked_fill(mask.round().bool(), MASKED_PIXEL_VALUE))
        context = {IMAGE_KEY: masked_latent, MASK_KEY: mask[None, None]}
        values_by_name = dict.fromkeys(guider.original_conds, context)
    else:
        black_latent = encode_image(torch.zeros_like(image)) if mask is None else None
        values_by_name = {
            name: {IMAGE_KEY: entry[IMAGE_KEY] if black_latent is None else black_latent}
            for name, entries in user_guider.original_conds.items()
            for entry in entries
            if IMAGE_KEY in entry
        }
    conditioning = {
        name: [entry | values for entry in guider.original_conds[name]] for name, values in values_by_name.items()
    }
    return copy_guider(guider, conditioning)
