"""Resolves a detector's name, hub id or path, and loads it."""

import filecmp
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import demo
from .calibration import IDENTITY_CALIBRATION
from .color_filter import get_base_nouns
from .detector import Detector
from .labels import COCO_LABELS, find_label
from .transformers_detector import load_transformers_detector
from .yolo import load_yolo

NounGroups = Sequence[Sequence[str]]  # the nouns of one group are counted in the same image
DEFAULT_DIRECTORY_HINT = "a directory, and give that directory's path instead"  # ends a download error


@dataclass(frozen=True)
class DetectorSpec:
    source: str  # a hub id or a path
    load: Callable[[str, Path | str], Detector]  # takes `source` and the directory for a manual download
    is_class_agnostic: bool = False  # only its boxes are used, and CLIP names them


DETECTORS = {
    "detr": DetectorSpec("facebook/detr-resnet-50", load_transformers_detector),
    "owlv2": DetectorSpec("google/owlv2-base-patch16-ensemble", load_transformers_detector),
    "rt-detr": DetectorSpec("PekingU/rtdetr_v2_r50vd", load_transformers_detector),
    "yolos": DetectorSpec("hustvl/yolos-tiny", load_transformers_detector),
    "clip": DetectorSpec("facebook/detr-resnet-50", load_transformers_detector, is_class_agnostic=True),
}


def can_count_with_detr(nouns: Sequence[str]) -> bool:
    """Return whether `nouns` map to distinct COCO classes. If they do not, "auto" selects OWLv2."""
    labels = [find_label(noun, COCO_LABELS) for noun in get_base_nouns(nouns)]
    return None not in labels and len(set(labels)) == len(labels)


def _load_yolo_source(source: str, _manual_download_directory: Path | str) -> Detector:
    detector = load_yolo(Path(source))
    # The demo's YOLO knows every object that the demo can draw, and the demo must need no download.
    if filecmp.cmp(source, demo.DETECTOR_PATH, shallow=False):
        detector.calibration = IDENTITY_CALIBRATION
        detector.requires_verifier = False
    return detector


def resolve_detector(name: str, noun_groups: NounGroups = ()) -> DetectorSpec:
    """Resolve a key of DETECTORS, "auto", "demo", a YOLO file, a transformers directory or a hub id."""
    if name == "auto":
        name = "detr" if all(map(can_count_with_detr, noun_groups)) else "owlv2"
    if name in DETECTORS:
        return DETECTORS[name]
    source = str(demo.DETECTOR_PATH) if name == "demo" else name
    is_yolo = Path(source).is_file() or Path(source).suffix == ".pt"
    return DetectorSpec(source, _load_yolo_source if is_yolo else load_transformers_detector)


def load_detector(spec: DetectorSpec, manual_download_directory: Path | str = DEFAULT_DIRECTORY_HINT) -> Detector:
    return spec.load(spec.source, manual_download_directory)
