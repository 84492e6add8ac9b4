"""Arrange Count."""

from functools import partial
from typing import Any

import numpy as np
from comfy_api.latest import io
from torch import Tensor

from ..core import validation
from ..core.editing import LAYOUTS
from ..core.editing.compositing import Canvas, LayoutConfig
from ..core.editing.patch import Patch, crop_array
from ..core.errors import InvalidInputError
from ..core.image_io.tensors import to_array, to_rgb
from ..core.pipelines.arrange import run_arrange
from ..core.pipelines.configs import DEFAULT_CANVAS_SIZE, EditConfig
from ..core.reporting import create_metadata, get_file_stem
from ..core.validation import MAX_COUNT, MAX_PAGE_SIZE
from ..core.visualization import draw_comparison
from . import io_types
from .bounding_boxes import BoundingBoxes, create_bounding_box
from .edit_inputs import COUNT_TOOLTIP, EditInputs, create_edit_inputs
from .io_types import BoundingBoxType
from .metadata import METADATA_INPUTS, record_entry
from .model_loader import MODEL_LOADER
from .ui import NodeProgress, create_node_output, create_report_outputs


def _draw_patch(patch: Patch, mask: Tensor) -> None:
    crop_array(mask.numpy(), patch.box)[:] = patch.values


class ArrangeCount(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        size_tooltip = "An object's maximum length, as a fraction of the image's shorter edge. 0 is automatic."
        canvas_tooltip = "In pixels. 0 is the background's size, or else the model's default. A4 is 2480 x 3508."
        objects_tooltip = "Images of one object each. Without them, the model generates the object."
        objects_mask_tooltip = "The object in each image, even roughly painted, or Load Image's transparency mask."
        background_tooltip = "Without it, the model generates the prompt's scene, or it is light gray."
        variation_tooltip = "Varies each copy's size, angle and tint. Off gives exact copies, which are not resampled."
        color_tooltip = 'Instead of `background`: a color such as "white" or "#ffe8c0", or "transparent".'
        return io_types.create_schema(
            node_id="ArrangeCount",
            display_name="Arrange Count",
            description="Lays out exactly N objects, from your images or the model, and resamples them into one image.",
            search_aliases=["counting book", "repeat object", "layout", "collage", "grid of objects", "N copies"],
            inputs=[
                io.String.Input("noun", default="7 objects", tooltip='The target: "7 apples", or "3 cats and 2 dogs".'),
                io.Int.Input("count", default=0, min=0, max=MAX_COUNT, tooltip=COUNT_TOOLTIP),
                io.Combo.Input("layout", options=list(LAYOUTS), tooltip="How the objects are positioned."),
                io.Float.Input("size", default=0.0, min=0.0, max=1.0, step=0.01, tooltip=size_tooltip),
                io.Int.Input("width", default=0, min=0, max=MAX_PAGE_SIZE, step=4, tooltip=canvas_tooltip),
                io.Int.Input("height", default=0, min=0, max=MAX_PAGE_SIZE, step=4, tooltip=canvas_tooltip),
                io_types.create_seed_input("Varies the objects, their positions and the resampling."),
            ],
            optional=[
                io.Image.Input("objects", tooltip=objects_tooltip),
                io.Mask.Input("objects_mask", tooltip=objects_mask_tooltip),
                io.Image.Input("background", tooltip=background_tooltip),
                io.Mask.Input("region", tooltip="Where the objects go. Without it, on the ground."),
                *create_edit_inputs(),
                io.Boolean.Input("variation", default=True, tooltip=variation_tooltip),
                io.String.Input("background_color", default="", tooltip=color_tooltip),
            ],
            outputs=[
                io.Image.Output("image", tooltip="The strongest resampling that keeps the count, or else the collage."),
                io.Mask.Output("object_masks", tooltip="One mask per object in the collage, grouped by noun."),
                BoundingBoxType.Output("bboxes", tooltip="The objects' boxes, in the same order."),
                *create_report_outputs(is_list=False),
            ],
            hidden=list(METADATA_INPUTS),
        )

    @classmethod
    def execute(
        cls,
        noun: str,
        count: int,
        layout: str,
        size: float,
        width: int,
        height: int,
        seed: int,
        objects: Tensor | None = None,
        objects_mask: Tensor | None = None,
        background: Tensor | None = None,
        region: Tensor | None = None,
        variation: bool = True,
        background_color: str = "",
        **edit_inputs: Any,
    ) -> io.NodeOutput:
        inputs = EditInputs(**edit_inputs)
        is_resampled = inputs.model is not None and inputs.strength > 0
        validation.validate_canvas_size(width, height, is_resampled=is_resampled)
        request = inputs.create_request(noun, count)
        if inputs.model is not None and inputs.prompt:
            inputs.prompt.get_clip()  # raises if there is none to encode the object and the background with
        backend = inputs.create_backend()
        if objects is None and not (backend and inputs.prompt):
            raise InvalidInputError("Connect `objects`, or else `model`, `vae` and `prompt` to generate them.")
        canvas = Canvas.from_request(
            width,
            height,
            default_size=backend.resolution if backend else DEFAULT_CANVAS_SIZE,
            background=None if background is None else to_array(to_rgb(background[0]).cpu()),
            color=background_color,
            is_resampled=is_resampled,
        )
        canvas_size = (canvas.height, canvas.width)
        region_mask = None if region is None else io_types.get_image_mask(region[:1], canvas_size).numpy()
        result = run_arrange(
            request,
            loader=MODEL_LOADER,
            counter_config=inputs.counter,
            backend=backend,
            prompt=inputs.prompt.prompt if inputs.prompt else None,
            objects=None if objects is None else objects.cpu().movedim(-1, 1),
            object_masks=None if objects_mask is None else objects_mask.reshape(-1, *objects_mask.shape[-2:]).cpu(),
            canvas=canvas,
            layout=LayoutConfig(layout=layout, size=size, region=region_mask, has_variation=variation),
            config=EditConfig(seed=seed, strength=inputs.strength),
            on_progress=NodeProgress().show_stage,
        )

        labels = np.repeat(request.nouns, request.target_counts).tolist()
        boxes = [
            create_bounding_box((patch.x, patch.y, *patch.values.shape[::-1]), score=1.0, label=label)
            for patch, label in zip(result.object_masks, labels, strict=True)
        ]
        draw_functions = [partial(_draw_patch, patch) for patch in result.object_masks]
        comparison = io_types.to_comfy_image(draw_comparison(result))
        record_entry(create_metadata(result), cls.hidden)
        return create_node_output(
            io_types.to_comfy_image(result.best.image),
            io_types.draw_object_masks(draw_functions, canvas_size, memory_advice="Reduce `width` and `height`."),
            BoundingBoxes([boxes]),
            result.count,
            result.verified,
            result.summary,
            comparison,
            get_file_stem(request, verified=result.verified),
            messages=[(result.summary, result.status)],
            previews=[comparison],
        )
