"""What a node shows while it runs and afterwards, and the report outputs that several nodes share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from comfy import model_management
from comfy.utils import ProgressBar
from comfy_api.latest import io, ui
from comfy_execution.utils import get_executing_context
from server import PromptServer
from torch import Tensor

from ..core.image_io.tensors import flatten_alpha, shrink_image, to_pil
from ..core.prompts.request import CountRequest
from ..core.reporting import create_metadata_entry, get_file_stem
from ..core.results import PipelineResult, ProgressEvent
from ..core.search.reporting import format_count_history, format_event
from ..core.visualization import draw_banner, draw_comparison
from ..counters.types import CountStatus
from .io_types import FILE_STEM_TOOLTIP, to_comfy_image
from .metadata import record_entry, record_outputs

PROGRESS_PREVIEW_SIZE = 512  # pixels
MAX_BATCH_PREVIEWS = 16

Batch = Tensor | dict[str, Any] | list[Tensor]  # IMAGE or MASK; LATENT; or batches of one that differ in size
Message = tuple[str, CountStatus | None]  # the status is None for a text that reports no count


class NodeProgress:
    """Updates the executing node's progress bar, preview and status line. Every update raises if the user cancelled."""

    def __init__(self) -> None:
        self._progress_bar = ProgressBar(1)
        self._search_events: list[ProgressEvent] = []

    def show_download(self, repository: str, received_bytes: int, total_bytes: int) -> None:
        amount = f": {received_bytes / 1e6:.0f} of {total_bytes / 1e6:.0f} MB" if total_bytes > 1e6 else ""
        self._send_update(f"Downloading {repository}{amount}", value=received_bytes, total=max(total_bytes, 1))

    def show_stage(self, event: ProgressEvent) -> None:
        self._send_update(event.stage, value=0, total=1, image=event.image)

    def show_search_event(self, event: ProgressEvent) -> None:
        self._search_events.append(replace(event, image=None))
        text = format_count_history(self._search_events)
        self._send_update(text, value=event.used_budget, total=event.total_budget, image=event.image)

    def show_training_event(self, event: ProgressEvent) -> None:
        self._send_update(format_event(event), value=event.used_budget, total=event.total_budget, image=event.image)

    def _send_update(self, text: str, *, value: int, total: int, image: Tensor | None = None) -> None:
        model_management.throw_exception_if_processing_interrupted()
        preview = None
        if image is not None:
            thumbnail = to_pil(shrink_image(flatten_alpha(image), PROGRESS_PREVIEW_SIZE))
            preview = ("JPEG", thumbnail, max(thumbnail.size))
        self._progress_bar.update_absolute(value, total, preview)
        context = get_executing_context()
        if context and PromptServer.instance.client_id:
            PromptServer.instance.send_progress_text(text, context.node_id, PromptServer.instance.client_id)


def create_node_output(*outputs: Any, messages: Sequence[Message], previews: Sequence[Tensor] = ()) -> io.NodeOutput:
    """Return `outputs`, with `messages` for web/count_token.js and `previews` (each an IMAGE) for ComfyUI to show."""
    record_outputs(outputs)
    try:
        saved_previews = [saved for preview in previews for saved in ui.PreviewImage(preview).values]
    except OSError as error:
        warning = f"No preview: cannot write to ComfyUI's temp directory ({error}). The outputs are not affected."
        logging.getLogger(__name__).warning(warning)
        saved_previews = []
        messages = [*messages, (warning, None)]
    # ComfyUI merges the calls for a list input by the first call's keys, so every call returns all three.
    payload = {
        "text": [text for text, _ in messages],
        "status": [status.value if status else None for _, status in messages],
        "images": saved_previews,
    }
    return io.NodeOutput(*outputs, ui=payload)


def number_messages(messages: Sequence[Message]) -> list[Message]:
    """Prefix one message per image with "Image 1: " and so on, unless there is only one image."""
    if len(messages) == 1:
        return list(messages)
    return [(f"Image {number}: {text}", status) for number, (text, status) in enumerate(messages, start=1)]


def create_report_outputs(*, is_list: bool) -> list[io.Output]:
    """Return the last five outputs of Count Sampler, Fix Count and Arrange Count."""
    outputs = [
        (io.Int, "count", "The measured count, summed over the nouns."),
        (
            io.Boolean,
            "verified",
            "True only if the count is the target and is verified, and no edit needs retouching.",
        ),
        (io.String, "verdict", "A text summary."),
        (io.Image, "sheet", "Before and after, with numbered boxes."),
        (io.String, "name", FILE_STEM_TOOLTIP),
    ]
    return [io_type.Output(name, tooltip=tooltip, is_output_list=is_list) for io_type, name, tooltip in outputs]


def split_batch(batch: Batch) -> list[Any]:
    """Split an IMAGE, a MASK or a LATENT into batches of one. A latent keeps the index that selects its noise."""
    if isinstance(batch, list):
        return batch
    if isinstance(batch, Tensor):
        return list(batch.split(1))
    latents = []
    for index in range(batch["samples"].shape[0]):
        samples = batch["samples"][index, None]  # a NestedTensor has no `split`
        batch_index = batch["batch_index"][index] if "batch_index" in batch else index
        latent = batch | {"samples": samples, "batch_index": [batch_index]}
        if "noise_mask" in batch:
            masks = batch["noise_mask"].reshape(-1, 1, *batch["noise_mask"].shape[-2:])
            latent["noise_mask"] = masks[index % len(masks), None]
        latents.append(latent)
    return latents


@dataclass(frozen=True)
class _ImageReport:
    count: int
    status: CountStatus
    summary: str
    comparison: Tensor  # an IMAGE
    file_stem: str


class BatchOutputs:
    """Collects the report outputs and the file metadata for the images of a batch, in order."""

    def __init__(self, hidden: io.HiddenHolder) -> None:
        self._hidden = hidden
        self._reports: list[_ImageReport] = []

    def add_result(self, result: PipelineResult) -> None:
        comparison = to_comfy_image(draw_comparison(result))
        file_stem = get_file_stem(result.best.counts.request, verified=result.verified)
        self._add_report(_ImageReport(result.count, result.status, result.summary, comparison, file_stem))

    def add_error(self, request: CountRequest, error: Exception) -> None:
        """Report an image that could not be processed and is passed on unchanged. Its count is 0."""
        summary = f"Error: {error}"
        banner = to_comfy_image(draw_banner(summary, CountStatus.FAILED))
        self._add_report(_ImageReport(0, CountStatus.FAILED, summary, banner, get_file_stem(request, verified=False)))

    def _add_report(self, report: _ImageReport) -> None:
        self._reports.append(report)
        verified = report.status is CountStatus.VERIFIED
        record_entry(create_metadata_entry(report.file_stem, report.summary, verified=verified), self._hidden)

    def to_node_output(self, *batches: Batch) -> io.NodeOutput:
        """Return `batches` and then the outputs of `create_report_outputs`, each as a list.

        Save Image takes one name per batch. So if the file stems differ, each image becomes a list item.
        """
        reports = self._reports
        file_stems = [report.file_stem for report in reports]
        comparisons = [report.comparison for report in reports]
        is_mixed = len(set(file_stems)) > 1 or any(isinstance(batch, list) for batch in batches)
        return create_node_output(
            *(split_batch(batch) if is_mixed else [batch] for batch in batches),
            [report.count for report in reports],
            [report.status is CountStatus.VERIFIED for report in reports],
            [report.summary for report in reports],
            comparisons,
            file_stems if is_mixed else file_stems[:1],
            messages=number_messages([(report.summary, report.status) for report in reports]),
            previews=comparisons[:MAX_BATCH_PREVIEWS],
        )
