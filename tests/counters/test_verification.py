"""The verifier, with the real DINOv2 and CLIP on drawn images."""

from dataclasses import replace

import pytest
import torch
from fixtures import draw_scene
from sprite_grids import GRID_STEP, draw_grid
from torchvision.ops import box_iou

from count_token.core.errors import InvalidInputError
from count_token.core.model_loader import ModelLoader
from count_token.core.pipelines.configs import TokenSearchConfig
from count_token.core.pipelines.token_search import run_token_search
from count_token.core.prompts.parser import parse_prompt
from count_token.core.search.loss import compute_ranking_loss
from count_token.counters.backbones import DinoBackbone
from count_token.counters.calibration import IDENTITY_CALIBRATION
from count_token.counters.clip_detector import ClipDetector
from count_token.counters.detector import Detector
from count_token.counters.segmentation import estimate_masks
from count_token.counters.tta import View, compress_jpeg
from count_token.counters.types import UnverifiedReason
from count_token.counters.verification import VerifyingCounter


class FixedBoxDetector(Detector):
    """Gives `boxes` the same score for every noun, in each view of the whole image."""

    name = "fixed"
    calibration = IDENTITY_CALIBRATION
    activation_bytes = 0
    network = torch.nn.Linear(1, 1)

    def __init__(self, boxes, score=0.95, **attributes):
        self.boxes = boxes
        self.score = score
        self.pass_count = 0
        vars(self).update(attributes)

    def get_class_indices(self, nouns):
        return [[0] for _ in nouns]

    def predict_boxes(self, images, nouns, input_scale):
        self.pass_count += 1
        boxes = self.boxes
        if input_scale < 1:  # the first pass is mirrored
            boxes = View(images, input_scale, is_mirrored=True).restore_boxes(boxes)
        return boxes[None], torch.full((1, len(boxes), 1), self.score)


@pytest.fixture(scope="module")
def create_counter(loader):
    return lambda detector: VerifyingCounter(detector, loader.load_matcher(DinoBackbone), loader.load_namer())


@pytest.fixture(scope="module")
def counter(loader, create_counter):
    """The demo's detector, with a verifier."""
    return create_counter(loader.load_detector("demo"))


@pytest.fixture(scope="module")
def clip_detector(loader):
    return ClipDetector(loader.load_detector("demo"), loader.load_namer())


@pytest.fixture(scope="module")
def apples():
    """Seven apples and a car, and their boxes."""
    return draw_grid(["apple"] * 7 + ["car"])[:2]


def test_verifier_stops_after_one_pass_when_image_is_easy(create_counter, apples):
    image, boxes = apples
    detector = FixedBoxDetector(boxes[:7])
    (result,) = create_counter(detector).count_objects(image, ["apples"])
    assert (result.count, result.verified, detector.pass_count, len(result.ambiguous_boxes)) == (7, True, 1, 0)


@pytest.mark.parametrize("fault", ["missed", "merged"])
def test_verifier_finds_every_object_when_detector_undercounts(create_counter, apples, fault):
    image, boxes = apples
    merged_box = torch.cat([boxes[0, :2], boxes[1, 2:]])[None]
    detected_boxes = boxes[:3] if fault == "missed" else torch.cat([merged_box, boxes[2:7]])
    (result,) = create_counter(FixedBoxDetector(detected_boxes)).count_objects(image, ["apples"])
    assert result.count == 7
    assert box_iou(result.detections.boxes, boxes[:7]).diagonal().min() > 0.6


@pytest.mark.parametrize("fault", ["background", "car"])
def test_false_detection_is_never_verified(create_counter, apples, fault):
    image, boxes = apples
    detected_boxes = boxes if fault == "car" else torch.cat([boxes[:7], boxes[4:5] + GRID_STEP])
    (result,) = create_counter(FixedBoxDetector(detected_boxes)).count_objects(image, ["apples"])
    assert result.count == 7 or not result.verified
    assert 7 in result.plausible_counts


def test_boxes_are_in_source_pixels_when_image_is_reduced(create_counter, apples, monkeypatch):
    image, boxes = apples
    monkeypatch.setattr("count_token.core.image_io.tensors._MAX_COUNTING_PIXELS", image[0, 0].numel())
    enlarged = image.repeat_interleave(2, -1).repeat_interleave(2, -2)
    (result,) = create_counter(FixedBoxDetector(boxes[:7])).count_objects(enlarged, ["apples"])
    assert box_iou(result.detections.boxes, 2 * boxes[:7]).diagonal().min() > 0.8


def test_count_is_unverified_when_detector_gives_nan(create_counter, apples):
    image, boxes = apples
    (result,) = create_counter(FixedBoxDetector(boxes, torch.nan)).count_objects(image, ["apples"])
    assert (result.reason, result.confidence) == (UnverifiedReason.NAN_SCORES, 0)


@pytest.mark.parametrize(
    ("box_count", "options", "expected_reason"),
    [
        (7, {}, None),
        (4, {}, UnverifiedReason.VERIFIER_DISAGREES),
        (7, {"score": 0.6, "has_scores": False}, UnverifiedReason.TRUNCATED_ANSWER),
    ],
)
def test_authoritative_count_stands_after_one_pass(create_counter, apples, box_count, options, expected_reason):
    image, boxes = apples
    detector = FixedBoxDetector(boxes[:box_count], is_authoritative=True, **options)
    (result,) = create_counter(detector).count_objects(image, ["apples"])
    assert (result.count, result.reason, detector.pass_count) == (box_count, expected_reason, 1)
    assert torch.equal(result.detections.boxes, boxes[:box_count])


def test_clip_detector_counts_nouns_that_box_detector_lacks(create_counter, clip_detector, monkeypatch):
    monkeypatch.setattr(clip_detector, "get_box_source", lambda nouns: (clip_detector.box_detector, []))
    image, _, _ = draw_grid(["banana"] * 5 + ["car"] * 3)
    results = create_counter(clip_detector).count_objects(image, ["bananas", "cars", "violins"])
    assert [result.count for result in results] == [5, 3, 0]
    assert not results[2].verified


def test_clip_detector_scores_have_gradient(clip_detector):
    image = draw_scene(banana=2).requires_grad_()
    scores = clip_detector.detect_boxes(image, ["bananas", "violins"]).scores[0]
    assert scores[:, 0].max() > 10 * scores[:, 1].max()
    assert torch.autograd.grad(scores.sum(), image)[0].abs().sum() > 0


def test_clip_detector_rejects_synonyms(clip_detector):
    with pytest.raises(InvalidInputError, match='"sofas" and "couches" are the same class'):
        clip_detector.get_class_indices(["sofas", "couches"])


def test_modified_noun_is_unverified_when_objects_lack_modifier(counter):
    (result,) = counter.count_objects(draw_scene(apple=4), ["rotten apples"])
    assert (result.count, result.label, result.verified) == (4, "apple", False)


def test_demo_counter_verifies_zero_only_when_other_noun_is_detected(loader):
    image = draw_scene(apple=4)
    nouns = ["apples", "dogs"]
    counter = loader.load_counter(None, nouns, is_demo=True)
    assert [(result.count, result.verified) for result in counter.count_objects(image, nouns)] == [(4, True), (0, True)]
    for result in counter.count_objects(torch.full_like(image, 0.5), nouns):
        assert (result.count, result.verified) == (0, False)


@pytest.mark.slow
def test_token_search_stops_when_only_absent_noun_is_unverified(counter, loader):
    class FixedCounterLoader(ModelLoader):
        def load_counter(self, *args, **options):
            return counter

    prompt = parse_prompt("a photo of 5 apples and no cars")
    prompt = replace(prompt, text=prompt.text.replace("and no cars", " " * 11))  # the demo would draw them
    backend = loader.load_backend("demo", is_token_search=True)
    result = run_token_search(backend, prompt, loader=FixedCounterLoader(), config=TokenSearchConfig(budget=150))
    assert (result.best.counts.counts, result.verified) == ((5, 0), False)
    assert result.cost < 50
    assert result.summary.splitlines()[-1] == "The other counts are verified. Look for cars yourself."


@pytest.mark.slow
def test_verifier_restores_count_when_perturbation_fools_all_views(counter, loader):
    demo_counter = loader.load_counter(None, ["apples"], is_demo=True)
    clean_image = draw_scene(apple=5)
    assert [(result.count, result.verified) for result in counter.count_objects(clean_image, ["apples"])] == [(5, True)]
    image = clean_image
    momentum = 0
    for _ in range(100):
        leaf = image.clone().requires_grad_()
        jpeg = leaf + (compress_jpeg(image) - image)
        views = [demo_counter.detect_objects(view, ["apples"]) for view in (leaf, leaf.flip(-1), jpeg, jpeg.flip(-1))]
        counts = {detections.positive_count for (detections,) in views}
        counts.add(demo_counter.count_objects(image, ["apples"])[0].count)
        if counts == {4}:
            break
        (gradient,) = torch.autograd.grad(sum(compute_ranking_loss(detections, [4]) for detections in views), leaf)
        momentum = 0.8 * momentum + gradient / gradient.abs().mean()
        perturbation = (image - 2 * momentum.sign() / 255 - clean_image).clamp(-16 / 255, 16 / 255)
        image = (clean_image + perturbation).clamp(0, 1)
    assert counts == {4}, "the perturbation had no effect"
    assert counter.count_objects(image, ["apples"])[0].count == 5


def test_estimated_masks_follow_object_shape():
    image, boxes, expected_masks = draw_grid(["banana"] * 3)
    estimates = estimate_masks(image, boxes)
    for estimate, box, expected in zip(estimates, boxes, expected_masks, strict=True):
        mask = torch.zeros_like(expected)
        estimate.draw_into(mask)
        assert expected.sum() < 0.6 * (box[2:] - box[:2]).prod(), "the box alone would pass"
        assert (mask & expected).sum() > 0.75 * (mask | expected).sum()
