"""A user's YOLO file, run as a bare network so that its scores keep their gradient."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor
from torchvision.ops import box_convert, clip_boxes_to_image

from ..core.errors import ModelLoadError, get_first_line
from ..core.image_io.opencv import import_opencv
from ..core.image_io.tensors import resize_image
from ..core.weights import WEIGHT_LOAD_ERRORS
from .calibration import ScoreCalibration
from .detector import FixedClassDetector
from .types import Detections, MaskLogits

LETTERBOX_VALUE = 114 / 255  # ultralytics' padding
MAX_MASK_PROPOSALS = 1000
MIN_ULTRALYTICS_VERSION = "8.4.190"  # as in requirements.txt
ULTRALYTICS_ENVIRONMENT = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
REINSTALL_HINT = (
    "Run `python -m pip install --force-reinstall --no-deps ultralytics` with the Python that runs Count Token, "
    "and restart."
)


class YoloDetector(FixedClassDetector):
    calibration = ScoreCalibration(0.05, 0.2, 0.7)  # from the scores of YOLOv8n and YOLO26n on photographs
    activation_bytes = 1.5 * 2**30  # of the largest, YOLOv9e

    def __init__(self, name: str, network: Any, input_size: int) -> None:
        self.name = name
        self.network = network
        self.input_size = input_size
        self.labels = network.names if isinstance(network.names, dict) else dict(enumerate(network.names))
        self.stride = max(int(network.stride.max()), 32)
        self.head = network.model[-1]
        self.head.dynamic = True  # its cached anchors would not follow the network between devices

    def _run_network(self, images: Tensor, input_scale: float) -> tuple[Tensor, Tensor, Tensor, Any, Tensor]:
        """Return boxes, scores, mask coefficients, mask prototypes, and the padded input's box in `images`."""
        # ultralytics' letterbox: fit the training size, then pad evenly to the stride.
        height, width = images.shape[-2:]
        scale = self.input_size / max(height, width)
        scale = max(input_scale * scale, min(scale, 1.0))  # `input_scale` reduces only upscaling
        h, w = max(round(height * scale), 1), max(round(width * scale), 1)
        pad_h, pad_w = -h % self.stride, -w % self.stride
        top, left = pad_h // 2, pad_w // 2
        resized = resize_image(images, (h, w), antialias=False)
        output = self.network(F.pad(resized, (left, pad_w - left, top, pad_h - top), value=LETTERBOX_VALUE))
        prototypes = None
        while not isinstance(output, Tensor):  # segmentation and pose heads nest their outputs
            output, prototypes = output[:2]
        if self.head.end2end:  # already its best boxes: x0, y0, x1, y1, score, class
            boxes, scores, class_ids, coefficients = output.tensor_split([4, 5, 6], dim=-1)
            scores = scores * F.one_hot(class_ids[..., 0].long(), len(self.labels))
        else:
            boxes, scores, coefficients = output.mT.tensor_split([4, 4 + len(self.labels)], dim=-1)
            boxes = box_convert(boxes, "cxcywh", "xyxy")
        origin = boxes.new_tensor([left, top] * 2)
        input_box = (boxes.new_tensor([0, 0, w + pad_w, h + pad_h]) - origin) / scale
        boxes = clip_boxes_to_image((boxes - origin) / scale, (height, width))
        return boxes, scores, coefficients, prototypes, input_box

    def predict_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float) -> tuple[Tensor, Tensor]:
        return self._run_network(images, input_scale)[:2]

    def segment_objects(self, image: Tensor, noun: str) -> Detections | None:
        if not hasattr(self.head, "proto"):
            return None
        boxes, scores, coefficients, prototypes, input_box = self._run_network(image.to(self.device), 1.0)
        noun_scores = scores[0, :, self.get_class_indices([noun])[0]].amax(1)
        top_scores, indices = noun_scores.topk(min(MAX_MASK_PROPOSALS, len(noun_scores)))
        logits = torch.einsum("qc,chw->qhw", coefficients[0, indices], prototypes[0])
        return Detections(boxes[0, indices], top_scores, masks=[MaskLogits(input_box, mask) for mask in logits])


def _import_ultralytics() -> None:
    """Import ultralytics and check its version.

    Its standard and headless distributions install to one directory, so pip does not notice when another package
    replaces or removes the files.
    """
    try:
        version = import_module("ultralytics").__version__
        import_module("ultralytics.nn.tasks")
    except (ImportError, AttributeError) as error:
        raise ModelLoadError(f"Cannot import ultralytics ({get_first_line(error)}). {REINSTALL_HINT}") from error
    if Version(version) < Version(MIN_ULTRALYTICS_VERSION):
        raise ModelLoadError(
            f"Loading a YOLO file safely needs ultralytics {MIN_ULTRALYTICS_VERSION} or later, but {version} is "
            f"installed. {REINSTALL_HINT}"
        )


@contextmanager
def isolate_ultralytics() -> Iterator[None]:
    """Import ultralytics without its telemetry, installs, patches and settings. Only loading needs this context."""
    cv2 = import_opencv()
    patched = [(torch, "save"), (PIL.Image, "open"), (cv2, "imread"), (cv2, "imwrite"), (cv2, "imshow")]
    with ExitStack() as stack:
        config_directory = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(patch.dict(os.environ, ULTRALYTICS_ENVIRONMENT, YOLO_CONFIG_DIR=config_directory))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(np.printoptions())
        stack.enter_context(torch._tensor_str.printoptions())
        for module, name in patched:
            stack.callback(setattr, module, name, getattr(module, name))
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        _import_ultralytics()
        # Its restricted loader adds to torch's list of safe classes permanently.
        stack.callback(torch.serialization.add_safe_globals, torch.serialization.get_safe_globals())
        stack.callback(torch.serialization.clear_safe_globals)
        yield


def load_yolo(path: Path) -> YoloDetector:
    if not path.is_file():
        raise ModelLoadError(f"There is no YOLO file at {path}.")
    if not hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        raise ModelLoadError(f"Loading a YOLO file safely needs torch 2.6 or later, got {torch.__version__}.")
    with isolate_ultralytics(), tempfile.TemporaryDirectory() as directory:
        from ultralytics.nn.modules.head import Detect
        from ultralytics.nn.tasks import torch_safe_load

        # A copy with a neutral name: ultralytics drops apostrophes from paths, and downloads names that it knows.
        copy = shutil.copyfile(path, Path(directory) / "weights.pt")
        try:
            checkpoint, _ = torch_safe_load(str(copy), safe_only=True)
            network = checkpoint.get("ema") or checkpoint["model"]
            head = network.model[-1]
            network = network.float().eval().fuse(verbose=False).requires_grad_(False)
        except (*WEIGHT_LOAD_ERRORS, TypeError, AttributeError, ImportError) as error:
            message = f"{path} is not an ultralytics YOLO: it is empty, truncated or in another format."
            raise ModelLoadError(message) from error
    head_name = type(head).__name__
    if not isinstance(head, Detect) or any(variant in head_name for variant in ("OBB", "World", "YOLOE")):
        raise ModelLoadError(f"{path} has a {head_name} head. Use a YOLO for detection, segmentation or pose.")
    size = (checkpoint.get("train_args") or {}).get("imgsz", 640)
    return YoloDetector(path.name, network, size if isinstance(size, int) else max(size))
