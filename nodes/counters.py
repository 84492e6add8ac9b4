"""The nodes that output a COUNTER."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from comfy_api.latest import io
from scipy import ndimage
from torch import Tensor

from ..core.errors import InvalidInputError
from ..core.image_io.tensors import to_rgb
from ..core.model_loader import CounterConfig
from ..core.validation import MAX_PIXELS, MAX_THRESHOLD, validate_range
from ..counters.clip_count import STATIC_SCALE, DensityCounter
from ..counters.registry import DETECTORS
from .bounding_boxes import create_bboxes_input, parse_bounding_boxes
from .comfy_detectors import create_comfy_detector
from .io_types import CounterType, create_schema, get_image_mask
from .model_loader import MODEL_LOADER
from .model_paths import find_clip_count_file, find_yolo_file, list_clip_count_files, list_yolo_files
from .wevisone_detector import is_wevisone

DETECTOR_NAMES = ("auto", *DETECTORS)
MAX_STATIC_SCALE = 1000
MAX_EXAMPLE_COUNT = 1000
MIN_PAINTED_AREA_RATIO = 0.1  # to the largest painted region; a smaller one is taken to be accidental
COUNTER_OUTPUT_TOOLTIP = "For any node's `counter`."
MARKING_MESSAGE = "Mark the examples in one way: paint `mask`, connect `bboxes`, or set `width` and `height`."


def _create_threshold_input() -> io.Input:
    tooltip = "The minimum score of an object. 0 is the detector's default."
    return io.Float.Input(
        "threshold", default=0.0, min=0.0, max=MAX_THRESHOLD, step=0.01, advanced=True, tooltip=tooltip
    )


class YOLODynamicScale(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        detector_tooltip = (
            "auto is DETR for COCO's classes, else OWLv2. clip counts any noun without OWLv2. "
            "YOLO files come from models/ultralytics."
        )
        potential_tooltip = "From CLIP-Count Potential. Without it, the detector's scores give the gradient."
        return create_schema(
            node_id="YOLODynamicScale",
            display_name="Count Detector (YOLO Dynamic Scale)",
            description="Selects the detector. Given a potential, it scales that to the detections (IoCo Eq. 5).",
            search_aliases=["detector", "YOLO", "DETR", "OWLv2", "CLIP", "counter"],
            inputs=[
                io.Combo.Input("detector", options=[*DETECTOR_NAMES, *list_yolo_files()], tooltip=detector_tooltip),
                _create_threshold_input(),
            ],
            optional=[CounterType.Input("potential", tooltip=potential_tooltip)],
            outputs=[CounterType.Output("counter", tooltip=COUNTER_OUTPUT_TOOLTIP)],
        )

    @classmethod
    def execute(cls, detector: str, threshold: float, potential: CounterConfig | None = None) -> io.NodeOutput:
        if potential and not potential.density_counter:
            raise InvalidInputError("`potential` has no density map. Connect CLIP-Count Potential to it, or nothing.")
        source = detector if detector in DETECTOR_NAMES else str(find_yolo_file(detector))
        return io.NodeOutput(replace(potential or CounterConfig(), detector=source, threshold=threshold))


class CLIPCountPotential(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        checkpoint_tooltip = "The authors' checkpoint, in models/count_token."
        scale_tooltip = "The summed density of one object."
        window_tooltip = "The authors' slower evaluation mode."
        output_tooltip = "For Count Detector, which scales it; or for Count Loss or Count Objects, at the static scale."
        return create_schema(
            node_id="CLIPCountPotential",
            display_name="CLIP-Count Potential",
            description="CLIP-Count's density map as a differentiable count (IoCo Eq. 4), for the paper's methods.",
            search_aliases=["CLIP-Count", "density map", "static scale"],
            inputs=[
                io.Combo.Input("checkpoint", options=list(list_clip_count_files()), tooltip=checkpoint_tooltip),
                io.Float.Input(
                    "static_scale",
                    default=STATIC_SCALE,
                    min=1,
                    max=MAX_STATIC_SCALE,
                    advanced=True,
                    tooltip=scale_tooltip,
                ),
                io.Boolean.Input("sliding_window", default=False, advanced=True, tooltip=window_tooltip),
            ],
            outputs=[CounterType.Output("counter", tooltip=output_tooltip)],
        )

    @classmethod
    def execute(cls, checkpoint: str, static_scale: float, sliding_window: bool) -> io.NodeOutput:
        validate_range("static_scale", static_scale, 1, MAX_STATIC_SCALE)
        network = MODEL_LOADER.load_density_counter(find_clip_count_file(checkpoint)).network
        density_counter = DensityCounter(network, scale=static_scale, sliding=sliding_window)
        return io.NodeOutput(CounterConfig(detector=None, density_counter=density_counter))


class HostCounter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        model_tooltip = "SAM 3 from Load Checkpoint, or RT-DETR from Load Diffusion Model. WeVisOne-VL needs none."
        clip_tooltip = "WeVisOne-VL from Load CLIP, or SAM 3's text encoder from the same loader as `model`."
        return create_schema(
            node_id="HostCounter",
            display_name="Host Counter (WeVisOne-VL, SAM 3, RT-DETR)",
            description="Counts with ComfyUI's WeVisOne-VL or SAM 3, which take any noun, or with its RT-DETR.",
            search_aliases=["WeVisOne", "SAM3", "segment anything", "RT-DETR", "detector"],
            optional=[
                io.Model.Input("model", tooltip=model_tooltip),
                io.Clip.Input("clip", tooltip=clip_tooltip),
                _create_threshold_input(),
            ],
            outputs=[CounterType.Output("counter", tooltip=COUNTER_OUTPUT_TOOLTIP)],
        )

    @classmethod
    def execute(cls, model: Any = None, clip: Any = None, threshold: float = 0.0) -> io.NodeOutput:
        if threshold and is_wevisone(clip):
            raise InvalidInputError(f"WeVisOne-VL gives no scores, so `threshold` must be 0, got {threshold:g}.")
        return io.NodeOutput(CounterConfig(threshold=threshold, external_detector=create_comfy_detector(model, clip)))


def _find_marked_boxes(is_marked: Tensor) -> Tensor:
    """Return the xyxy boxes [N, 4] of the connected regions of `is_marked` [H, W], except for very small ones."""
    labels, _ = ndimage.label(is_marked.numpy(), structure=np.ones((3, 3)))
    areas = np.bincount(labels.ravel())[1:]
    regions = zip(ndimage.find_objects(labels), areas >= MIN_PAINTED_AREA_RATIO * areas.max(initial=1), strict=True)
    return torch.tensor([[x.start, y.start, x.stop, y.stop] for (y, x), is_large in regions if is_large]).view(-1, 4)


def _is_background(is_marked: Tensor) -> bool:
    """Return whether `is_marked` [H, W] surrounds the objects, as a transparent background does."""
    corners = is_marked[[0, 0, -1, -1], [0, -1, 0, -1]]
    border = torch.cat([is_marked[0], is_marked[-1], is_marked[:, 0], is_marked[:, -1]])
    return bool(corners.sum() >= 2 or border.float().mean() > 0.5) and not is_marked.all()


def _find_painted_boxes(mask: Tensor, *, has_box: bool) -> Tensor | None:
    """Return the boxes [N, 4] of the regions painted in `mask` [H, W], or None if it is the image's transparency.

    Load Image gives both in one mask, so the shape decides. `has_box` says that another input marks the examples.
    """
    is_marked = mask > 0.5
    if _is_background(is_marked):
        if has_box:
            return None
        raise InvalidInputError(
            "`mask` is the image's transparent background, and marks no example. Set `x`, `y`, `width` and `height` "
            "around one object, or connect `bboxes`."
        )
    boxes = _find_marked_boxes(is_marked)
    if len(boxes) == 1 and has_box:
        raise InvalidInputError(f"{MARKING_MESSAGE} If `mask` is transparency, connect it to Count Objects instead.")
    if not len(boxes) and not has_box:
        raise InvalidInputError("`mask` has no value above 0.5. Paint over an object at full opacity, or give its box.")
    return None if has_box else boxes.float()


class CountByExample(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        bboxes_tooltip = "Instead of a mask: one box around each example. Of a batch, the first image's are used."
        mask_tooltip = "Painted over each example separately. With a box, it is the image's transparency."
        box_tooltip = "One example's box in pixels, if neither `mask` nor `bboxes` is used."
        return create_schema(
            node_id="CountByExample",
            display_name="Count By Example",
            description="A counter for objects that resemble the examples that you mark. It needs no noun.",
            search_aliases=["count like this", "exemplar", "few-shot counting", "any object"],
            inputs=[io.Image.Input("image", tooltip="An image that shows the object. Of a batch, the first is used.")],
            optional=[
                io.Mask.Input("mask", tooltip=mask_tooltip),
                create_bboxes_input(bboxes_tooltip),
                *(
                    io.Int.Input(name, default=0, min=0, max=MAX_PIXELS, tooltip=box_tooltip)
                    for name in ("x", "y", "width", "height")
                ),
            ],
            outputs=[CounterType.Output("counter", tooltip=COUNTER_OUTPUT_TOOLTIP)],
        )

    @classmethod
    def execute(
        cls,
        image: Tensor,
        mask: Tensor | None = None,
        bboxes: Any = None,
        x: int = 0,
        y: int = 0,
        width: int = 0,
        height: int = 0,
    ) -> io.NodeOutput:
        rgb_image = to_rgb(image[0]).cpu()
        if mask is not None:
            first_mask = mask.reshape(-1, *mask.shape[-2:])[:1]
            mask = get_image_mask(first_mask, rgb_image.shape[-2:]) if first_mask.any() else None
        if width or height:
            if bboxes is not None:
                raise InvalidInputError(MARKING_MESSAGE)
            bboxes = {"x": x, "y": y, "width": width, "height": height}
        if mask is None and bboxes is None:
            raise InvalidInputError(MARKING_MESSAGE)

        painted_boxes = None if mask is None else _find_painted_boxes(mask, has_box=bboxes is not None)
        boxes = parse_bounding_boxes(bboxes)[0].boxes if painted_boxes is None else painted_boxes
        validate_range("The number of examples", len(boxes), 1, MAX_EXAMPLE_COUNT)
        if mask is None or painted_boxes is not None:
            counter = MODEL_LOADER.load_exemplar_counter(rgb_image, boxes)
        else:  # `mask` is the image's transparency
            counter = MODEL_LOADER.load_exemplar_counter(rgb_image.lerp(torch.ones(()), mask), boxes)
            counter.opaque_image = rgb_image
        return io.NodeOutput(CounterConfig(exemplar_counter=counter))
