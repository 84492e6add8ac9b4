"""From the probabilities of candidates to a count, and the heads' bookkeeping. No large network runs."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from count_token.cli.bench.counters import summarize_confidence
from count_token.counters import subclasses
from count_token.counters.calibration import VERIFIED_CONFIDENCE
from count_token.counters.candidates import Candidates, CandidateSet
from count_token.counters.confidence import (
    CountEstimate,
    compute_count_distribution,
    create_count_result,
    load_confidence_model,
)
from count_token.counters.naming import VOCABULARY, VOCABULARY_EMBEDDINGS_PATH, find_parent_class
from count_token.counters.types import Assessment, CountResult, Detections, UnverifiedReason, assess_count

PROBABILITY_LISTS = st.lists(st.floats(0.001, 0.999), min_size=1, max_size=8)


def create_grid_boxes(count, box_size=9):
    corners = torch.cartesian_prod(torch.arange(11.0), torch.arange(11.0))[:count] * 10
    return torch.cat([corners, corners + box_size], 1)


def create_result(probabilities, confidence, box_size=9, object_span=5):
    candidates = Candidates(create_grid_boxes(len(probabilities), box_size), {}, torch.eye(1), object_span)
    return create_count_result(candidates, CountEstimate(torch.tensor(probabilities), confidence))


@given(PROBABILITY_LISTS)
def test_count_distribution_matches_enumeration(probabilities):
    expected = torch.zeros(len(probabilities) + 1)
    for outcome in product([False, True], repeat=len(probabilities)):
        expected[sum(outcome)] += torch.tensor(
            [p if is_true else 1 - p for p, is_true in zip(probabilities, outcome, strict=True)]
        ).prod()
    assert torch.allclose(compute_count_distribution(torch.tensor(probabilities)), expected, atol=1e-5)


@given(PROBABILITY_LISTS, st.floats(0.05, 0.999))
def test_result_is_consistent_with_confidence(probabilities, confidence):
    result = create_result(probabilities, confidence)
    assert sum(map(result.get_probability, range(60))) == pytest.approx(1, abs=1e-4)
    assert result.verified == (confidence >= VERIFIED_CONFIDENCE and result.count > 0)
    assert len(result.detections) == result.count
    if result.count:
        assert result.verified == (not len(result.ambiguous_boxes))


@pytest.mark.parametrize(
    ("detector_score", "confidence", "expected"), [(0.9, 0.95, True), (0, 0.95, False), (0, 0.99, True)]
)
def test_verification_needs_more_confidence_when_clip_alone_names_objects(detector_score, confidence, expected):
    candidates = Candidates(
        create_grid_boxes(1), {"detector_mean": torch.tensor([2.0 * detector_score])}, torch.eye(1), 5
    )
    assert create_count_result(candidates, CountEstimate(torch.ones(1), confidence)).verified == expected


def test_result_marks_doubted_regions():
    result = create_result([0.99, 0.7, 0.4, 0.01], confidence=0.5)
    assert result.count == 2
    assert torch.equal(result.ambiguous_boxes, create_grid_boxes(4)[1:3])
    assessments = [assess_count(result, count) for count in (1, 3, 8)]
    assert assessments == [Assessment.PROBABLY_RIGHT, Assessment.PROBABLY_RIGHT, Assessment.CERTAINLY_WRONG]


@pytest.mark.parametrize(
    ("count", "confidence", "options", "expected_reason"),
    [
        (33, 0.5, {"box_size": 16}, UnverifiedReason.DENSE_OCCLUSION),
        (33, 0.1, {}, UnverifiedReason.CROWDED),
        (33, 0.5, {}, UnverifiedReason.UNCONFIRMED_OBJECTS),
        (33, 0.99, {"object_span": 2}, UnverifiedReason.TOO_SMALL),
        (100, 0.99, {}, None),
        (121, 0.99, {}, UnverifiedReason.TOO_MANY),
    ],
)
def test_count_is_estimate_when_objects_are_occluded_small_or_many(count, confidence, options, expected_reason):
    result = create_result([0.9999] * count, confidence, **options)
    assert result.reason is expected_reason
    assert result.is_occluded == (expected_reason in (UnverifiedReason.DENSE_OCCLUSION, UnverifiedReason.CROWDED))


@pytest.mark.parametrize("name", ["noun", "example"])
@given(order=st.permutations(range(6)), seed=st.integers(0, 100))
def test_model_is_independent_of_candidate_order(name, order, seed):
    model = load_confidence_model(name)
    values = torch.randn(len(model.feature_names), 6, generator=torch.Generator().manual_seed(seed))

    def estimate_count(indices):
        features = dict(zip(model.feature_names, values[:, indices], strict=True))
        return model(Candidates(create_grid_boxes(6, box_size=25)[indices], features, torch.eye(6), object_span=5))

    assert torch.allclose(
        estimate_count(order).probabilities, estimate_count([*range(6)]).probabilities[order], atol=1e-5
    )


@pytest.mark.parametrize("anchor_count", [1, 2, 3])
def test_box_gives_one_candidate_per_anchor(anchor_count):
    box = torch.tensor([[0.0, 0, 100, 100]])
    anchored = Detections(box.repeat(anchor_count, 1), torch.full((anchor_count,), 0.9))
    points = torch.tensor([[20.0, 20], [50, 20], [80, 20]])[:anchor_count]
    merged = Detections(box, torch.ones(1))
    candidates = CandidateSet(
        [SimpleNamespace(anchored=anchored, anchor_points=points, dense=merged, unique=merged)] * 2
    )
    candidates.add_source("detector", merged)
    assert candidates.get_scores("anchor").shape == (2, anchor_count)
    assert candidates.get_scores("anchor").all()
    assert candidates.get_scores("detector").sum() == 1


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([0.99, 0.99, 0.01], (2, "", True)),
        ([0.85, 0.99, 0.01], (2, "", False)),
        ([0.99, 0.4, 0.01], (1, "", False)),
        ([0.6, 0.6, 0.01], (3, "cat", False)),
        ([0.01, 0.01, 0.01], (3, "cat", False)),
    ],
)
def test_subclass_is_counted_only_when_one_object_clearly_belongs_to_it(monkeypatch, probabilities, expected):
    monkeypatch.setattr(subclasses, "_compute_subclass_probabilities", lambda *_: torch.tensor(probabilities))
    cats = CountResult.from_detections(Detections(create_grid_boxes(3), torch.ones(3)))
    result = subclasses.select_subclass(None, None, cats, "kittens", "cat")
    assert (result.count, result.label, result.verified) == expected


@pytest.mark.parametrize(
    ("noun", "expected"),
    [("kittens", "cat"), ("wooden lions", "lion"), ("flamingos", None), ("sofas", None), ("oboes", None)],
)
def test_parent_class_is_found_only_for_narrower_noun(noun, expected):
    assert find_parent_class(noun) == expected


def test_vocabulary_has_one_embedding_per_word():
    assert len(load_file(VOCABULARY_EMBEDDINGS_PATH)["embeddings"]) == len(set(VOCABULARY)) == len(VOCABULARY)


def test_confidence_bins_compare_stated_with_observed():
    rows = summarize_confidence([(0.9, True), (0.5, False), (0.2, False), (0.5, True)] * 4)
    assert [(row["cases"], row["stated"]) for row in rows] == [(4, 0.2), (4, 0.5), (4, 0.5), (4, 0.9)]
    assert [rows[0]["observed"], rows[3]["observed"], rows[1]["standard_error"]] == [0, 1, 0.25]
