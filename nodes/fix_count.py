"""Fix Count."""

from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..core import validation
from ..core.backends.base import ImageEditor
from ..core.editing.planner import EditConstraints
from ..core.errors import InvalidInputError
from ..core.image_io.tensors import Array
from ..core.pipelines.acceptance import validate_counter_config
from ..core.pipelines.configs import EditConfig
from ..core.pipelines.fix import run_fix
from ..core.prompts.lists import parse_counts
from ..core.reporting import NODE_TERMS
from ..core.validation import MAX_BATCH_SIZE, MAX_COUNT, MAX_EDIT_PIXELS
from . import io_types
from .bounding_boxes import create_bboxes_input, parse_batch_boxes
from .edit_inputs import COUNT_TOOLTIP, EditInputs, create_edit_inputs
from .metadata import METADATA_INPUTS
from .model_loader import MODEL_LOADER
from .ui import BatchOutputs, NodeProgress, create_report_outputs


def _get_constraint_mask(masks: Tensor | None, images: Tensor, index: int) -> Array | None:
    """Return the mask [H, W] for `images[index]`, or None if it is empty, as Load Image's is without any paint."""
    if masks is None:
        return None
    mask = io_types.get_image_mask(masks, images.shape[1:3], index=index, image_count=len(images))
    return mask.numpy() if mask.any() else None


def _stack_if_same_shape(tensors: list[Tensor]) -> Tensor | list[Tensor]:
    """Return a batch, or batches of one if `extend` has changed the sizes."""
    is_uniform = len({tensor.shape for tensor in tensors}) == 1
    return torch.stack(tensors) if is_uniform else [tensor[None] for tensor in tensors]


class FixCount(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        numbers_tooltip = 'Objects to erase first, as numbered in `sheet`: "2, 5-7".'
        images_tooltip = "The edited images. One whose count may be right, or cannot be corrected, is unchanged."
        mask_tooltip = "Where each image changed. Where it is black, no pixel did."
        return io_types.create_schema(
            node_id="FixCount",
            display_name="Fix Count",
            description="Gives any image the target count: it erases extra objects, or copies some to free space.",
            search_aliases=["correct count", "remove object", "add object", "erase", "inpaint", "too many"],
            inputs=[
                io.Image.Input("images", tooltip="Any batch, with or without alpha."),
                io.String.Input("noun", default="7 apples", tooltip='The target: "7 apples", or "3 cats and 2 dogs".'),
                io.Int.Input("count", default=0, min=0, max=MAX_COUNT, tooltip=COUNT_TOOLTIP),
                io_types.create_seed_input("Varies the positions of copies, and the resampling."),
            ],
            optional=[
                io.Mask.Input("keep", tooltip="No pixel changes under it."),
                io.Mask.Input("add_in", tooltip="Copies go inside it."),
                io.Mask.Input("erase", tooltip="Any stroke or click on an object erases it first."),
                io.String.Input("erase_numbers", default="", tooltip=numbers_tooltip),
                *create_edit_inputs(),
                create_bboxes_input("A box for every object, from any node. They replace the counter's count."),
                io.Boolean.Input("extend", default=False, tooltip="Widens an image that has no room for a copy."),
                io_types.create_editor_input(),
            ],
            outputs=[
                io.Image.Output("images", is_output_list=True, tooltip=images_tooltip),
                io.Mask.Output("mask", is_output_list=True, tooltip=mask_tooltip),
                *create_report_outputs(is_list=True),
            ],
            hidden=list(METADATA_INPUTS),
        )

    @classmethod
    def execute(
        cls,
        images: Tensor,
        noun: str,
        count: int,
        seed: int,
        keep: Tensor | None = None,
        add_in: Tensor | None = None,
        erase: Tensor | None = None,
        erase_numbers: str = "",
        bboxes: Any = None,
        extend: bool = False,
        editor: ImageEditor | None = None,
        **edit_inputs: Any,
    ) -> io.NodeOutput:
        """An invalid image is passed on with an error message. The node raises only if every image has one."""
        validation.validate_range("The number of images", len(images), 1, MAX_BATCH_SIZE)
        validation.validate_range("The number of pixels to edit", images.shape[1] * images.shape[2], 1, MAX_EDIT_PIXELS)
        inputs = EditInputs(**edit_inputs)
        request = inputs.create_request(noun, count)
        erase_priority_ids = parse_counts(erase_numbers)
        given_boxes = None if bboxes is None else parse_batch_boxes(bboxes, len(images))
        config = EditConfig(seed=seed, strength=inputs.strength)
        backend = inputs.create_backend()
        # Load the counter before the loop, so that a failed download is not retried for every image.
        validate_counter_config(inputs.counter)
        use_demo_counter = inputs.counter is None and bool(backend and backend.is_demo)
        MODEL_LOADER.load_counter(inputs.counter, request.nouns, is_demo=use_demo_counter)
        progress = NodeProgress()
        fixed_images = list(images.cpu().float())
        changed_masks = list(torch.zeros(images.shape[:3]))
        outputs = BatchOutputs(cls.hidden)
        errors = []
        for index, channels in enumerate(fixed_images):
            constraints = EditConstraints(
                protected_mask=_get_constraint_mask(keep, images, index),
                placement_mask=_get_constraint_mask(add_in, images, index),
                erase_priority_mask=_get_constraint_mask(erase, images, index),
                erase_priority_ids=erase_priority_ids,
                can_extend=extend,
            )
            try:
                result = run_fix(
                    channels.movedim(-1, 0)[None],
                    request,
                    loader=MODEL_LOADER,
                    counter_config=inputs.counter,
                    backend=backend,
                    editor=editor,
                    prompt=inputs.prompt.prompt if inputs.prompt else None,
                    boxes=given_boxes[index].boxes if given_boxes else None,
                    box_labels=given_boxes[index].labels if given_boxes else (),
                    constraints=constraints,
                    config=config,
                    notes=given_boxes[index].notes if given_boxes else (),
                    terms=NODE_TERMS,
                    on_progress=progress.show_stage,
                )
            except InvalidInputError as error:
                errors.append(error)
                outputs.add_error(request, error)
                continue
            outputs.add_result(result)
            fixed_images[index] = result.best.image[0].movedim(0, -1)
            assert result.changed_mask is not None
            changed_masks[index] = result.changed_mask
        if len(errors) == len(images):
            raise errors[0]
        return outputs.to_node_output(*map(_stack_if_same_shape, (fixed_images, changed_masks)))
