"""Export Fix Count's edits for grading: `python -m scripts.fit_quality.export IMAGE_DIRECTORY OUTPUT_DIRECTORY`.

IMAGE_DIRECTORY has a labels.csv, as for `bench fix`. Image N of OUTPUT_DIRECTORY belongs to line N of its edits.jsonl,
whose `grade` is then to be filled in.
"""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from count_token.cli.bench.datasets import read_labels
from count_token.core.editing.planner import Edit, EditConstraints, EditPlanner
from count_token.core.errors import EditError
from count_token.core.image_io.tensors import read_image, to_array, to_pil, to_tensor
from count_token.core.model_loader import CounterConfig, ModelLoader
from count_token.core.pipelines.configs import EditConfig
from count_token.core.pipelines.edit_context import EditContext
from count_token.core.pipelines.fix import segment_scene
from count_token.core.prompts.request import CountRequest
from count_token.counters.backbones import DinoBackbone

from .samples import Sample, measure_sample, write_samples

CHOICE_COUNT = 2  # of erasures, and of copies, for each image


def iter_edits(planner: EditPlanner) -> Iterator[Edit]:
    """Yield the planner's first choices."""
    for count_change in (-1, 1):
        rejected: list[Edit] = []
        with suppress(EditError):
            for _ in range(CHOICE_COUNT):
                is_copy = count_change > 0
                edit = (
                    planner.plan_addition(0, [], rejected)
                    if is_copy
                    else planner.plan_erasure(0, planner.image, [], rejected)
                )
                rejected.append(edit)
                yield edit


def export_edits(image_directory: Path, output_directory: Path, detector: str) -> None:
    output_directory.mkdir(parents=True)
    loader = ModelLoader()
    backbone = loader.load_matcher(DinoBackbone).backbone
    samples: list[Sample] = []
    for label in read_labels(image_directory, None):
        image = to_array(read_image(label.file)[0])
        context = EditContext(loader, loader.load_counter(CounterConfig(detector), [label.noun]), None, EditConfig())
        counts = context.count_objects(image, CountRequest((label.noun,), (label.count,)))
        if not (counts.count and counts.matches_target):
            continue
        instances, other_masks = segment_scene(image, counts, counts, context)
        planner = EditPlanner(image, instances, EditConstraints(), seed=0, other_masks=other_masks)
        for edit in iter_edits(planner):
            masks = planner.get_masks_after(edits=())
            samples.append(measure_sample(image, edit, masks, backbone, file=label.file.name, method="fix"))
            edited = image.copy()
            edit.layer.draw_on(edited)
            to_pil(to_tensor(edited)).save(output_directory / f"{len(samples)}.png")
            write_samples(samples, output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--detector", default="auto")
    export_edits(**vars(parser.parse_args()))
