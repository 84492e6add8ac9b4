"""Single-pass detection, box filtering and test-time augmentation, with the demo's detector."""

import pytest
import torch
from fixtures import draw_scene
from hypothesis import given
from hypothesis import strategies as st

from count_token.core.errors import InvalidInputError
from count_token.core.search.loss import apply_dynamic_scale, compute_ranking_loss
from count_token.counters import tta
from count_token.counters.boxes import select_countable_boxes, suppress_duplicates
from count_token.counters.calibration import IDENTITY_CALIBRATION, ScoreCalibration
from count_token.counters.detection_counter import DetectionCounter
from count_token.counters.detector import Detector, DetectorOutput
from count_token.counters.transformers_detector import OwlDetector
from count_token.counters.types import CountResult, Detections, MaskLogits, UnverifiedReason

OBJECT_BOXES = [[10, 10, 40, 40], [45, 10, 75, 40], [10, 50, 40, 80], [85, 50, 100, 80]]
OBJECT_SCORES = [0.9, 0.8, 0.85, 0.8]


@pytest.fixture
def counter(loader):
    return loader.load_counter(None, ["apples"], is_demo=True)


def test_counter_returns_one_result_per_noun(counter):
    results = counter.count_objects(draw_scene(apple=3, orange=2), ["red apples", "oranges", "dogs"])
    summaries = [(result.count, len(result.detections), result.verified) for result in results]
    assert summaries == [(3, 3, True), (2, 2, True), (0, 0, True)]


@pytest.mark.parametrize(
    ("nouns", "message"),
    [(["giraffes"], 'cannot count "giraffes"'), (["cats", "kittens"], 'both "cats" and "kittens"')],
)
def test_counter_rejects_nouns_when_detector_has_no_distinct_class(counter, nouns, message):
    with pytest.raises(InvalidInputError, match=message):
        counter.validate_nouns(nouns)


@pytest.mark.parametrize("count", [0, 2, 5, 28])
def test_single_pass_detection_finds_all_objects(counter, count):
    assert counter.detect_objects(draw_scene(apple=count), ["apples"])[0].positive_count == count


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (333, 517)])
def test_counter_returns_zero_when_blank_image_has_odd_size(counter, size):
    assert counter.count_objects(torch.ones(1, 3, *size), ["apples"])[0].count == 0


@pytest.mark.parametrize("strength", [0.42, 0.5, 0.58])
def test_count_is_unverified_when_object_is_translucent(counter, strength):
    assert not counter.count_objects(draw_scene(apple=4, partial_strength=strength), ["apples"])[0].verified


def test_count_is_unverified_when_perturbation_fools_single_pass(counter):
    clean_image = draw_scene("sketch", apple=5)
    image = clean_image
    for _ in range(60):
        image = image.detach().requires_grad_()
        (detections,) = counter.detect_objects(image, ["apples"])
        if detections.high_confidence_count == detections.candidate_count == 6:
            break
        (gradient,) = torch.autograd.grad(-compute_ranking_loss([detections], [6]), image)
        image = clean_image + (image + gradient.sign() / 255 - clean_image).clamp(-12 / 255, 12 / 255)
    assert detections.high_confidence_count == detections.candidate_count == 6, "the perturbation had no effect"
    (result,) = counter.count_objects(image.detach().clamp(0, 1), ["apples"])
    assert (result.count, result.verified) == (5, False)


@given(st.integers(0, 50), st.floats(0, 1e4))
def test_dynamic_scale_returns_detection_count_with_finite_gradient(detection_count, total):
    density_sum = torch.tensor(total, requires_grad=True)
    count = apply_dynamic_scale(density_sum, detection_count)
    (gradient,) = torch.autograd.grad(count, density_sum)
    assert count.item() == detection_count
    assert 0 < gradient < torch.inf
    if detection_count and total > 1e-6:
        assert gradient.item() == pytest.approx(detection_count / total, rel=1e-5)


def select_with_extra_box(box, score):
    boxes = torch.tensor([*OBJECT_BOXES, box]).float()
    return sorted(select_countable_boxes(boxes, torch.tensor([*OBJECT_SCORES, score]), (100, 100)).tolist())


@pytest.mark.parametrize(
    ("box", "score"),
    [
        pytest.param([12, 11, 41, 40], 0.7, id="duplicate"),
        pytest.param([8, 8, 78, 42], 0.95, id="group"),
        pytest.param([12, 52, 26, 70], 0.55, id="part"),
        pytest.param([45, 96, 75, 100], 0.6, id="truncated"),
        pytest.param([60, 60, 63, 63], 0.6, id="tiny"),
    ],
)
def test_box_filter_removes_spurious_box(box, score):
    assert select_with_extra_box(box, score) == [0, 1, 2, 3]


@given(st.integers(1, 4), st.integers(12, 40), st.floats(0.55, 0.75))
def test_box_filter_keeps_near_object_when_distant_ones_lie_in_its_box(distant_count, size, score):
    distant_boxes = [[110 + 45 * index, 110, 110 + 45 * index + size, 110 + 2 * size] for index in range(distant_count)]
    boxes = torch.tensor([[100, 100, 300, 500], *distant_boxes]).float()
    indices = suppress_duplicates(boxes, torch.tensor([0.999] + [score] * distant_count))
    assert sorted(indices.tolist()) == list(range(len(boxes)))


def test_box_filter_keeps_tiny_box_when_confidence_is_high():
    assert select_with_extra_box([60, 60, 63, 63], 0.965) == [0, 1, 2, 3, 4]


def test_view_restores_boxes_to_source_pixels():
    image = torch.zeros(1, 3, 100, 200)
    image[..., 45:55, 85:105] = 1
    expected = torch.tensor([85.0, 45, 105, 55])
    for view in [*tta.create_augmented_views(image), *tta.create_tile_views(image, (2, 2))]:
        y, x = (view.image[0, 0] > 0.5).nonzero().T
        box = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]).float()
        assert torch.equal(view.restore_boxes(box[None])[0], expected)


@given(st.integers(1, 4000), st.integers(1, 4000), st.booleans())
def test_tile_grid_covers_image_within_tile_limit(height, width, is_empty):
    grid = tta.choose_tile_grid(torch.tensor([] if is_empty else [[0.0, 0, width, height]]), (height, width))
    assert bool(grid) == (is_empty or max(height, width) > 2.2 * min(height, width))
    if grid:
        is_covered = torch.zeros(1, 1, height, width, dtype=torch.bool)
        for tile in tta.create_tile_views(is_covered, grid):
            tile.image.fill_(True)
        assert is_covered.all()
        assert grid[0] * grid[1] <= 24


def test_fusion_gives_tiles_half_of_weight():
    view = Detections(torch.tensor([[0.0, 0, 40, 40]]), torch.tensor([0.9]))
    tile = Detections(torch.tensor([[70.0, 70, 90, 90]]), torch.tensor([0.8]))
    region = torch.tensor([50.0, 50, 100, 100])
    fused = tta.fuse_views([view] * 4, [(tile, region)], (100, 100))
    assert fused.detections.scores.tolist() == pytest.approx([0.9, 0.4])


@given(st.floats(0.01, 0.99))
def test_calibration_maps_reference_scores_to_fixed_values(threshold):
    calibration = ScoreCalibration(0.05, 0.2, 0.7).with_threshold(threshold)
    scores = calibration.calibrate_scores(torch.tensor([calibration.min_score, threshold, calibration.high_confidence]))
    assert scores.tolist() == pytest.approx([0.1, 0.5, 0.9], abs=1e-3)


@given(st.floats(0.01, 0.99), st.lists(st.floats(0, 1, width=32), min_size=1))
def test_calibration_is_monotonic_with_finite_gradient(threshold, values):
    raw_scores = torch.tensor(sorted(values), requires_grad=True)
    scores = ScoreCalibration(0.05, 0.2, 0.7).with_threshold(threshold).calibrate_scores(raw_scores)
    assert (scores.diff() >= 0).all()
    assert torch.autograd.grad(scores.sum(), raw_scores)[0].isfinite().all()


def test_owl_calibration_separates_objects_from_clutter():
    scores = OwlDetector.calibration.calibrate_scores(torch.tensor([0.6] * 7 + [0.04] * 8))
    detections = Detections(torch.zeros(15, 4), scores)
    assert detections.high_confidence_count == detections.candidate_count == 7
    assert detections.is_stable
    assert not detections.is_crowded


@pytest.mark.parametrize("index", [2, -1, slice(2, None), [2], torch.tensor([2]), torch.tensor([False, False, True])])
def test_detections_index_selects_same_row_of_all_fields(index):
    boxes = torch.arange(12.0).view(3, 4)
    masks = [MaskLogits(box, torch.ones(2, 2)) for box in boxes]
    detections = Detections(boxes, torch.tensor([1.0, 0.75, 0.5]), masks=masks)
    selected = Detections.from_parts([detections[:2], detections[:0], detections[2:]])[index]
    assert selected.to_xywh() == [[8, 9, 2, 2]]
    assert (selected.scores.tolist(), selected.class_ids.tolist()) == ([0.5], [2])
    assert selected.masks[0] is masks[2]


@given(st.permutations(range(6)))
def test_result_is_in_row_major_order_when_rows_are_uneven(order):
    corners = torch.tensor([[0.0, 4], [30, 0], [60, 8], [5, 44], [35, 49], [65, 40]])
    boxes = torch.cat([corners, corners + 20], 1)
    result = CountResult.from_detections(Detections(boxes[order], torch.tensor(order)))
    assert torch.equal(result.detections.boxes, boxes)
    assert result.detections.scores.tolist() == [*range(6)]


class LimitedDetector(Detector):
    """Detects an object in each 10 x 10 cell, with a low score and at most 20 per pass."""

    calibration = IDENTITY_CALIBRATION
    activation_bytes = 0
    network = get_class_indices = predict_boxes = None
    is_scalable = False  # so that it gets one view per pass

    def detect_boxes(self, images, nouns, input_scale=1.0):
        corners = (images[0, 0, 2::10, 2::10] > 0.25).nonzero()[:20].flip(1) * 10.0 + 1
        scores = torch.full((1, len(corners), 1), 0.45)
        return DetectorOutput(torch.cat([corners, corners + 8], 1)[None], scores, scores[..., 0])


def test_counter_estimates_from_tiles_when_image_is_crowded():
    (result,) = DetectionCounter(LimitedDetector()).count_objects(torch.ones(1, 3, 100, 100), ["dots"])
    assert result.count > 50
    assert result.reason is UnverifiedReason.CROWDED
