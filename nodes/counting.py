"""Count Objects: counts, boxes and masks for finished images."""

from typing import Any

import torch
from comfy import model_management
from comfy.utils import ProgressBar
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from ..core.errors import DownloadError, InvalidInputError, ModelLoadError
from ..core.image_io.tensors import to_rgb
from ..core.model_loader import CounterConfig
from ..core.pipelines.count import apply_ignore_mask, run_count
from ..core.prompts.request import CountRequest, parse_request
from ..core.reporting import NODE_TERMS, format_confidence, format_correction_advice, format_given_note
from ..core.validation import MAX_BATCH_SIZE, MAX_COUNT, validate_range
from ..core.visualization import draw_heat_map, draw_numbered_boxes
from ..counters.types import CountStatus, ImageCounts, MaskLogits
from . import io_types
from .bounding_boxes import BoundingBoxes, LabeledBoxes, create_bboxes_input, create_bounding_box, parse_batch_boxes
from .io_types import DEFAULT_COUNTER_TOOLTIP, BoundingBoxType, CounterType, CountPrompt, CountPromptType
from .model_loader import MODEL_LOADER
from .output_links import can_skip_outputs, is_output_linked
from .ui import Message, create_node_output, number_messages

IGNORE_MODE = "what to ignore"
REGION_MODE = "where to count"
MAX_OBJECT_NUMBER = 1000
MASK_OUTPUT_SLOTS = (4, 5)  # `mask` and `object_masks`
SKIPPED_MASKS_ERROR = "Count Objects computed no masks. Remove its `is_changed` entry from the submitted graph."
NO_MATCH_NOTE = "No image matches. Any nodes after `matching` did not run, and may show an earlier run's image."


def _create_request(noun: str, target_count: int, prompt: CountPrompt | None, *, has_exemplar: bool) -> CountRequest:
    if prompt and target_count:
        raise InvalidInputError(
            f"`prompt` sets the target counts, but `wanted` is {target_count}. Set it to 0, or disconnect `prompt`."
        )
    if prompt:
        return CountRequest.from_prompt(prompt.prompt)
    return parse_request("objects" if has_exemplar and not noun.strip() else noun, target_count or None)


def _to_bounding_boxes(counts: ImageCounts) -> list[dict[str, Any]]:
    return [
        create_bounding_box(xywh, score=score, label=label)
        for result, label in zip(counts.results, counts.labels, strict=True)
        for xywh, score in zip(result.detections.to_xywh(), result.detections.scores.tolist(), strict=True)
    ]


def _describe_counts(counts: ImageCounts, given_boxes: LabeledBoxes | None, earlier_messages: list[Message]) -> str:
    """Return one image's text. An unverified count gets advice, unless one of `earlier_messages` has the same."""
    if given_boxes:
        return " ".join([f"{counts}.", format_given_note(counts), *given_boxes.notes])
    text = f"{counts}. {format_confidence(counts.confidence)}" if counts.confidence else f"{counts}."
    if all(result.verified for result in counts.results):
        return text
    advice = format_correction_advice(counts, NODE_TERMS)
    return text if any(earlier.endswith(advice) for earlier, _ in earlier_messages) else f"{text}\n{advice}"


class _CountOutputs:
    """Collects the outputs for a batch. An image that is never added has a count of 0, and black outputs."""

    def __init__(self, images: Tensor, *, object_number: int, pass_unverified: bool, with_masks: bool) -> None:
        self._images = images
        self._selection = slice(object_number - 1, object_number) if object_number else slice(None)
        self._pass_unverified = pass_unverified
        self._with_masks = with_masks
        self._counts = [0] * len(images)
        self._verified = [False] * len(images)
        self._overlays = torch.zeros(*images.shape[:3], 3)
        self._heat_maps = torch.zeros(*images.shape[:3], 3)
        self._masks = torch.zeros(images.shape[:3])
        self._object_masks: list[MaskLogits] = []
        self._bboxes = BoundingBoxes([] for _ in images)
        self._matching_indices: list[int] = []

    def add_image(self, index: int, counted_image: Tensor, counts: ImageCounts) -> None:
        self._counts[index] = counts.count
        self._verified[index] = counts.verified
        self._overlays[index] = io_types.to_comfy_image(draw_numbered_boxes(counted_image, counts))
        self._heat_maps[index] = io_types.to_comfy_image(draw_heat_map(counted_image, counts))
        for object_mask in (counts.detections.masks or [])[self._selection]:
            object_mask.draw_into(self._masks[index])
            self._object_masks.append(object_mask)
        self._bboxes[index] = _to_bounding_boxes(counts)[self._selection]
        if counts.verified or (self._pass_unverified and counts.matches_target):
            self._matching_indices.append(index)

    def to_node_output(self, messages: list[Message]) -> io.NodeOutput:
        if not self._matching_indices:
            matching_images = ExecutionBlocker(None)
            messages = [*messages, (NO_MATCH_NOTE, None)]
        elif len(self._matching_indices) == len(self._images):
            matching_images = self._images
        else:
            matching_images = self._images[self._matching_indices]
        object_masks = io_types.draw_object_masks(
            [object_mask.draw_into for object_mask in self._object_masks],
            self._masks.shape[1:],
            memory_advice="Set `number`, or count fewer images.",
        )
        masks = (self._masks, object_masks) if self._with_masks else (ExecutionBlocker(SKIPPED_MASKS_ERROR),) * 2
        outputs = (self._counts, self._verified, self._overlays, self._heat_maps, *masks)
        return create_node_output(*outputs, self._bboxes, matching_images, messages=messages)


class CountObjects(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        noun_tooltip = 'What to count: "apples", "red apples, oranges", or with target counts, "3 cats and 2 dogs".'
        target_tooltip = "The target count. 0 accepts any count."
        number_tooltip = "Output only this object's mask and box. 0 outputs all."
        mode_tooltip = "What the white area of `mask` means."
        pass_tooltip = "Let `matching` also pass an unverified count that equals the target."
        verified_tooltip = "Per image, whether its count is verified, and equals the target if there is one."
        return io_types.create_schema(
            node_id="CountObjects",
            display_name="Count Objects",
            description="Counts objects in any images, gives their boxes and masks, and reports unverified counts.",
            search_aliases=["count image", "how many", "object detection", "object mask", "filter batch"],
            inputs=[
                io.Image.Input("images", tooltip="Any batch."),
                io.String.Input("noun", default="apples", tooltip=noun_tooltip),
            ],
            optional=[
                CounterType.Input("counter", tooltip=DEFAULT_COUNTER_TOOLTIP),
                io.Mask.Input("mask", tooltip="Load Image's mask for a transparent image, or a region."),
                CountPromptType.Input("prompt", tooltip="From Count Prompt or Count Token Inject. It replaces `noun`."),
                io.Int.Input("wanted", default=0, min=0, max=MAX_COUNT, tooltip=target_tooltip),
                io.Int.Input("number", default=0, min=0, max=MAX_OBJECT_NUMBER, tooltip=number_tooltip),
                io.Combo.Input("mask_marks", options=[IGNORE_MODE, REGION_MODE], advanced=True, tooltip=mode_tooltip),
                io.Boolean.Input("pass_unverified", default=False, advanced=True, tooltip=pass_tooltip),
                create_bboxes_input("A box for every object, from any node. They replace the counter's count."),
            ],
            outputs=[
                io.Int.Output("counts", is_output_list=True, tooltip="One per image, summed over the nouns."),
                io.Boolean.Output("verified", is_output_list=True, tooltip=verified_tooltip),
                io.Image.Output("boxes", tooltip='The images with numbered boxes, and doubted regions marked "?".'),
                io.Image.Output("heat_map", tooltip="Where the counter detects the noun."),
                io.Mask.Output("mask", tooltip="One mask per image, covering all its objects."),
                io.Mask.Output("object_masks", tooltip="One mask per object, ordered by image and then by number."),
                BoundingBoxType.Output(
                    "bboxes", tooltip="Per image, its objects' boxes in the order of their numbers."
                ),
                io.Image.Output("matching", tooltip="Only the verified images. With none, later nodes do not run."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> bool:
        return is_output_linked(MASK_OUTPUT_SLOTS)

    @classmethod
    def execute(
        cls,
        images: Tensor,
        noun: str,
        counter: CounterConfig | None = None,
        mask: Tensor | None = None,
        prompt: CountPrompt | None = None,
        wanted: int = 0,
        number: int = 0,
        mask_marks: str = IGNORE_MODE,
        pass_unverified: bool = False,
        bboxes: Any = None,
    ) -> io.NodeOutput:
        """An invalid image gets an error message. The node raises only if every image has one."""
        validate_range("The number of images", len(images), 1, MAX_BATCH_SIZE)
        validate_range("number", number, 0, MAX_OBJECT_NUMBER)
        request = _create_request(noun, wanted, prompt, has_exemplar=bool(counter and counter.exemplar_counter))
        batch_boxes = None if bboxes is None else parse_batch_boxes(bboxes, len(images))
        with_masks = not can_skip_outputs(MASK_OUTPUT_SLOTS, cls.hidden)
        outputs = _CountOutputs(images, object_number=number, pass_unverified=pass_unverified, with_masks=with_masks)
        progress_bar = ProgressBar(len(images))
        messages: list[Message] = []
        errors = []
        for index, channels in enumerate(images):
            model_management.throw_exception_if_processing_interrupted()
            image_mask = None
            if mask is not None:
                image_mask = io_types.get_image_mask(mask, channels.shape[:2], index=index, image_count=len(images))
            ignore_mask = image_mask if mask_marks == IGNORE_MODE else None
            given_boxes = batch_boxes[index] if batch_boxes else None
            try:
                image = to_rgb(channels.cpu())
                counts = run_count(
                    image,
                    request,
                    loader=MODEL_LOADER,
                    counter_config=counter,
                    boxes=given_boxes.boxes if given_boxes else None,
                    box_labels=given_boxes.labels if given_boxes else (),
                    ignore_mask=ignore_mask,
                    region_mask=image_mask if mask_marks == REGION_MODE else None,
                    with_masks=with_masks,
                    check_cancelled=model_management.throw_exception_if_processing_interrupted,
                )
                outputs.add_image(index, apply_ignore_mask(image, ignore_mask), counts)
                progress_bar.update(1)
                if number > counts.count:
                    raise InvalidInputError(f"`number` is {number}, but there is no such object: {counts}.")
                messages.append((_describe_counts(counts, given_boxes, messages), counts.status))
            except (DownloadError, ModelLoadError):
                raise  # every other image would fail in the same way
            except InvalidInputError as error:
                errors.append(error)
                messages.append((f"Error: {error}", CountStatus.FAILED))
        if len(errors) == len(images):
            raise errors[0]
        return outputs.to_node_output(number_messages(messages))
