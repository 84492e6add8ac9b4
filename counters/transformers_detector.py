"""Detectors from transformers: DETR, YOLOS, RT-DETR and similar models, and OWLv2 for any noun.

Their torchvision processors prepare the images, which is differentiable on float tensors.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from ..core.device import autocast_half
from ..core.prompts.morphology import get_lemma
from ..core.weights import translate_load_errors
from .backbones import fetch_model_directory, load_pretrained, silence_transformers
from .calibration import IDENTITY_CALIBRATION, SIGMOID_CALIBRATION, ScoreCalibration
from .detector import Detector, FixedClassDetector


class TransformersDetector(Detector):
    def __init__(self, name: str, network: nn.Module, processor: Any) -> None:
        self.name = name
        self.network = network.eval().requires_grad_(False)
        self.network.to(memory_format=torch.channels_last)  # a ResNet is a third faster in this layout
        self.processor = processor
        self.is_scalable = bool(dict(processor.size).get("shortest_edge"))

    def preprocess_images(self, images: Tensor, input_scale: float, **processor_options: bool) -> Tensor:
        size = {key: length for key, length in dict(self.processor.size).items() if length}
        if self.is_scalable:
            size = {key: round(input_scale * length) for key, length in size.items()}
        inputs = list(images.cpu() if images.is_mps else images)  # Apple GPUs lack the antialiased resize
        options = {"input_data_format": "channels_first", "do_rescale": False, **processor_options}
        batch = self.processor(images=inputs, size=size, return_tensors="pt", **options)
        return batch["pixel_values"].to(images.device)


class DetrDetector(FixedClassDetector, TransformersDetector):
    activation_bytes = 0.7 * 2**30

    def __init__(self, name: str, network: Any, processor: Any) -> None:
        super().__init__(name, network, processor)
        self.labels = network.config.id2label
        has_softmax = network.config.model_type in ("detr", "yolos")
        self.calibration = IDENTITY_CALIBRATION if has_softmax else SIGMOID_CALIBRATION

    def resize_view(self, image: Tensor, input_scale: float) -> Tensor:
        return self.preprocess_images(image, input_scale, do_normalize=False)

    def predict_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float) -> tuple[Tensor, Tensor]:
        pixels = self.preprocess_images(images, input_scale)
        with autocast_half(self.device):
            output = self.network(pixel_values=pixels)
        height, width = images.shape[-2:]
        boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy") * images.new_tensor([width, height] * 2)
        # DETR and YOLOS have a "no object" class and a softmax. RT-DETR scores each class independently.
        logits = output.logits.float()
        return boxes, logits.softmax(-1)[..., :-1] if logits.shape[-1] > len(self.labels) else logits.sigmoid()


class OwlDetector(TransformersDetector):
    """OWLv2, which takes the nouns as text."""

    # transformers' example drops boxes under 0.1, and scores two clear cats at 0.61 and 0.67.
    # D2D (arXiv 2510.19278) counts at 0.2.
    calibration = ScoreCalibration(0.1, 0.2, 0.5)
    activation_bytes = 2.2 * 2**30

    def __init__(self, name: str, network: nn.Module, processor: Any, tokenizer: Any) -> None:
        super().__init__(name, network, processor)
        self.tokenizer = tokenizer

    def get_class_indices(self, nouns: Sequence[str]) -> list[list[int]]:
        return [[index] for index in range(len(nouns))]

    def predict_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float) -> tuple[Tensor, Tensor]:
        queries = [f"a photo of a {get_lemma(noun)}" for noun in nouns] * len(images)
        text = self.tokenizer(queries, padding="max_length", max_length=16, truncation=True, return_tensors="pt")
        text = text.to(images.device)
        pixels = self.preprocess_images(images, input_scale)
        with autocast_half(self.device):
            output = self.network(text["input_ids"], pixels, text["attention_mask"])
        boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy") * max(images.shape[-2:])  # it pads to a square
        is_best_noun = output.logits == output.logits.amax(-1, keepdim=True)  # a box belongs to one noun
        return boxes, output.logits.float().sigmoid() * is_best_noun


def load_transformers_detector(source: str, manual_download_directory: Path | str) -> Detector:
    """Load a hub id or a directory. If the download fails, the error names `manual_download_directory`."""
    import transformers

    directory = fetch_model_directory(source, manual_download_directory)
    with silence_transformers(), translate_load_errors(source):
        is_owl = transformers.AutoConfig.from_pretrained(directory).model_type == "owlv2"
        model_class = transformers.Owlv2ForObjectDetection if is_owl else transformers.AutoModelForObjectDetection
        network = load_pretrained(model_class, directory, source)
        processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="torchvision")
        if is_owl:
            return OwlDetector(source, network, processor, transformers.AutoTokenizer.from_pretrained(directory))
        return DetrDetector(source, network, processor)
