"""Runs the counters' networks on labelled images, and caches their candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from count_token.cli.bench.datasets import Label, read_labels
from count_token.core.image_io.tensors import read_image
from count_token.core.model_loader import ModelLoader
from count_token.core.prompts.morphology import get_lemma
from count_token.counters.backbones import DinoBackbone
from count_token.counters.candidates import Candidates
from count_token.counters.evidence import ImageEvidence
from count_token.counters.labels import is_related
from count_token.counters.naming import ObjectNamer
from count_token.counters.verification import VerifyingCounter

from ..box_labels import ImageBoxes, read_box_labels
from ..optimization import save_atomic

# These may be in any image without being in its prompt, so they are never used as absent nouns.
INCIDENTAL_NOUNS = ("birds", "cars", "chairs", "flowers")
SIMILAR_NOUN_COUNT = 3  # nouns, of which one is used as the absent noun
EXAMPLE_FRACTION = 0.6  # of the cases with boxes, which are also counted by example
NO_BOXES = torch.zeros(0, 4)


@dataclass(frozen=True)
class Sample:
    subset: str  # the directory's name, and the variant
    variant: str  # "coco", "other", "absent", "example", or "unnamed" for a COCO noun without the detector's class
    label: Label
    true_boxes: Tensor | None = None
    unsure_boxes: Tensor = NO_BOXES
    passes: Sequence[Candidates | None] = ()


def _choose_absent_noun(namer: ObjectNamer, label: Label, nouns: Sequence[str]) -> str:
    """Return one of `nouns` that the prompt lacks: at random for half of the images, and otherwise a look-alike."""
    rng = Random(label.file.name)
    absent = [noun for noun in nouns if get_lemma(noun) not in label.prompt and not is_related(noun, label.noun)]
    absent.sort(key=lambda noun: -float(namer.embed_noun(noun) @ namer.embed_noun(label.noun)))
    return rng.choice(absent if rng.random() < 0.5 else absent[:SIMILAR_NOUN_COUNT])


def _list_samples(directory: Path, counter: VerifyingCounter, box_labels: dict[str, ImageBoxes]) -> Iterator[Sample]:
    labels = read_labels(directory)
    nouns = sorted({label.noun for label in labels} - set(INCIDENTAL_NOUNS))
    for label in labels:
        has_class = bool(counter.detector.get_box_source([label.noun])[1])
        sample = Sample(directory.name, "example" if label.exemplar_box else "coco" if has_class else "other", label)
        if boxes := box_labels.get(label.file.name):
            sample = replace(
                sample, true_boxes=boxes.objects[label.noun], unsure_boxes=boxes.unsure.get(label.noun, NO_BOXES)
            )
        yield sample
        if label.is_unambiguous and sample.variant == "coco":
            yield replace(sample, variant="unnamed")
        rng = Random(f"{label.file.name} {label.noun}")
        if (
            label.is_unambiguous
            and sample.variant != "example"
            and sample.true_boxes is not None
            and label.count > 1
            and rng.random() < EXAMPLE_FRACTION
        ):
            exemplar_box = rng.choice(sample.true_boxes.tolist())
            yield replace(sample, variant="example", label=replace(label, exemplar_box=exemplar_box))
    for label in {label.file: label for label in labels if label.prompt}.values():
        noun = _choose_absent_noun(counter.namer, label, nouns)
        yield Sample(directory.name, "absent", Label(label.file, noun, 0, 0, 0, True, []), true_boxes=NO_BOXES)


@torch.no_grad()
def _run_passes(sample: Sample, counter: VerifyingCounter, loader: ModelLoader) -> list[Candidates | None]:
    label = sample.label
    image, scale = read_image(label.file)
    if sample.variant == "example":
        return [
            loader.load_exemplar_counter(image, torch.tensor([label.exemplar_box]) / scale).gather_candidates(image)
        ]
    evidence = ImageEvidence(image, counter.matcher, counter.proposer, counter.namer)
    passes = []
    for run_pass in (counter.run_first_pass, counter.run_second_pass):
        run_pass(evidence, [] if sample.variant == "unnamed" else [label.noun])
        passes.append(evidence.gather_candidates(label.noun, other_nouns=(), class_name=label.noun))
        if sample.variant == "absent" and passes == [None]:  # the second would search tiles, to no purpose
            return [None, None]
    return passes


def load_samples(directories: Sequence[Path], work_directory: Path) -> list[Sample]:
    """Return the samples of each directory's labels.csv, with their candidates. Processes can share the work."""
    work_directory.mkdir(parents=True, exist_ok=True)
    loader = ModelLoader()
    counter = VerifyingCounter(loader.load_detector("clip"), loader.load_matcher(DinoBackbone), loader.load_namer())
    box_labels = read_box_labels("benchmarks")
    samples = {
        work_directory / f"{sample.subset} {sample.label.file.name} {sample.label.noun} {sample.variant}.pt": sample
        for directory in directories
        for sample in _list_samples(directory, counter, box_labels)
    }
    for path, sample in Random().sample(list(samples.items()), len(samples)):
        if not path.exists():
            save_atomic([entry and asdict(entry) for entry in _run_passes(sample, counter, loader)], path)
    return [
        replace(sample, passes=[entry and Candidates(**entry) for entry in torch.load(path, weights_only=True)])
        for path, sample in samples.items()
    ]
