import gc
from functools import cache

import pytest
import torch
from fake_backends import RESPONSES, FakeBackend, FakeCounter, get_true_counts, run_fake_search
from hypothesis import given, settings
from hypothesis import strategies as st

from count_token.core.backends.base import Candidate, create_noise
from count_token.core.pipelines.configs import TOKEN_METHODS, IocoConfig, TokenSearchConfig
from count_token.core.pipelines.token_search import run_search_loop, run_token_search
from count_token.core.prompts.parser import parse_prompt
from count_token.core.search.evaluator import Evaluator
from count_token.core.search.number_line import NumberLine
from count_token.core.search.strategies import perturb_token, propose_next_seed
from count_token.core.search.trial import Proposal, SearchHistory

SYSTEMATIC_COUNTER_FAULTS = ["false negatives", "false positives"]
ALL_FAULTS = [
    "",
    *SYSTEMATIC_COUNTER_FAULTS,
    "noisy scores",
    "undercounts crowds",
    "NaN scores",
    "NaN image",
    "no backward",
    "low memory",
    "very low memory",
    "lossy preview",
]
EMBEDDING_SCALES = [2**-10, 1, 2**10]


def search_count_range(counts, response="linear", fault="", **config_fields):
    """Search for each of `counts`, with the count as the seed."""
    return [search_count(count, response, fault, **config_fields) for count in counts]


@cache
def search_count(count, response, fault, **config_fields):
    return run_fake_search(FakeBackend(response, fault=fault), f"{count} cats", seed=count, **config_fields)


def search_on_demo(loader, text, config, on_progress=None):
    backend = loader.load_backend("demo", is_token_search=True)
    return run_token_search(backend, parse_prompt(text), loader=loader, config=config, on_progress=on_progress)


def count_token_only_successes(results):
    return sum(result.verified and result.token.noise is None for result in results)


def get_strategies(result):
    return [event.stage for event in result.events]


def get_absolute_error(attempt):
    return sum(map(abs, attempt.counts.count_errors))


def propose_baseline(backend, text):
    return Proposal(Candidate.from_prompt(backend, parse_prompt(text), seed=0), "start")


@settings(max_examples=200)
@given(
    backend=st.builds(
        FakeBackend,
        response=st.sampled_from(list(RESPONSES)),
        embedding_scale=st.sampled_from(EMBEDDING_SCALES),
        fault=st.sampled_from(ALL_FAULTS),
        has_preview_decoder=st.booleans(),
    ),
    text=st.builds("{} cats{}".format, st.integers(1, 40), st.sampled_from(["", "", " and 3 dogs"])),
    method=st.sampled_from(["exact"] * 4 + list(TOKEN_METHODS)),
    seed=st.integers(0, 2**64 - 2),
    budget=st.integers(1, 90),
    allow_new_seeds=st.booleans(),
)
def test_search_keeps_invariants_on_any_backend(backend, text, method, seed, budget, allow_new_seeds):
    if method == "reusable":
        budget += 60
    result = run_fake_search(backend, text, method=method, seed=seed, budget=budget, allow_new_seeds=allow_new_seeds)
    best = result.best
    counts = best.counts.counts
    recounted = FakeCounter(backend.fault).verify_counts(best.image, nouns=(), detections=())
    assert backend.pass_count == result.cost <= budget
    assert counts == tuple(entry.count for entry in recounted)
    baseline_may_have_nan = backend.fault.startswith("NaN") and (method == "reusable" or "dogs" in text)
    assert baseline_may_have_nan or get_absolute_error(best) <= get_absolute_error(result.baseline)
    assert not result.verified or counts == parse_prompt(text).counts
    assert backend.fault in SYSTEMATIC_COUNTER_FAULTS or counts == get_true_counts(best.image)
    assert result.summary.startswith("Verified") == result.verified
    assert result.token.result.get("verified", result.verified) == result.verified
    assert all(vector.isfinite().all() for vector in result.token.vectors)

    candidate = best.candidate
    seed_noise = create_noise(candidate.seed, backend.sampler_config.latent_shape)
    assert allow_new_seeds or candidate.seed == seed
    assert torch.cosine_similarity(seed_noise.flatten(), candidate.noise.flatten(), dim=0) > 0.95
    assert candidate.noise.norm().item() == pytest.approx(seed_noise.norm().item(), rel=1e-4)
    assert (result.token.noise is None) == torch.equal(seed_noise, candidate.noise)
    faultless_backend = FakeBackend(backend.response, backend.embedding_scale)
    assert torch.equal(faultless_backend.decode_sample(faultless_backend.sample_candidate(candidate)), best.image)


def test_fake_number_words_are_not_collinear():
    segments = NumberLine(FakeBackend()).word_vectors.diff(dim=0)
    assert torch.cosine_similarity(segments[1:], segments[:-1]).max() < 0.5


def test_fake_object_depends_on_all_noise_values():
    backend = FakeBackend()
    candidate = propose_baseline(backend, "9 cats").candidate
    candidate.noise.requires_grad_()
    latent = backend.render_with_gradient(candidate)[0].flatten()
    (grad,) = torch.autograd.grad(latent[(latent - 0.5).abs().argmin()], candidate.noise)
    assert grad.all()


@pytest.mark.parametrize("response", ["linear", "undercount", "jumps", "plateaus", "saturates", "oscillates"])
@pytest.mark.parametrize("fault", ["", "no backward", "undercounts crowds"])
def test_exact_verifies_nearly_every_reachable_count(response, fault):
    success_count = sum(result.verified for result in search_count_range(range(1, 26), response, fault))
    assert success_count >= (18 if fault == "no backward" else 20)  # without a gradient, a plateau splits by chance


@pytest.mark.parametrize("fault", SYSTEMATIC_COUNTER_FAULTS)
def test_exact_verifies_wrong_counts_when_counter_is_biased(fault):
    results = search_count_range(range(5, 15), fault=fault)
    assert all(result.verified for result in results)
    assert any(get_true_counts(result.best.image) != result.token.prompt.counts for result in results)


def test_exact_needs_no_modified_noise_for_75_percent_of_counts():
    assert count_token_only_successes(search_count_range(range(1, 26))) >= 0.75 * 25


@pytest.mark.parametrize("budget", [20, 150, 600])
def test_exact_changes_noise_after_bounded_token_search(budget):
    result = run_fake_search(FakeBackend("empty"), budget=budget)
    strategies = get_strategies(result)
    noise_index = next(index for index, strategy in enumerate(strategies) if strategy.startswith("noise"))
    assert {"number", "token"} <= set(strategies[:noise_index])
    assert result.events[noise_index - 1].used_budget <= min(budget, 50)


def test_token_gradient_adds_successes_when_response_has_plateaus():
    with_gradient = search_count_range(range(1, 26), "plateaus")
    without_gradient = search_count_range(range(1, 26), "plateaus", fault="no backward")
    assert count_token_only_successes(with_gradient) > count_token_only_successes(without_gradient)


def test_perturb_token_appends_row_without_changing_number():
    backend = FakeBackend("empty")
    history = SearchHistory(max_passes=1)
    run_search_loop(Evaluator(backend, FakeCounter()), history, [propose_baseline(backend, "12 cats and 3 dogs")])
    vectors = perturb_token(backend, history).candidate.vectors
    assert [len(vector) for vector in vectors] == [2, 2]
    assert [NumberLine(backend).find_number(vector[0]) for vector in vectors] == pytest.approx([12, 3])


def test_exact_keeps_seed_noise_when_new_seeds_are_allowed():
    results = search_count_range(range(3, 13), "plateaus", allow_new_seeds=True)
    assert all(result.token.noise is None for result in results)
    assert any(result.verified and result.token.seed != seed for seed, result in enumerate(results, start=3))


def test_search_path_is_independent_of_embedding_scale():
    results = [run_fake_search(FakeBackend("plateaus", scale), seed=3) for scale in EMBEDDING_SCALES]
    paths = [[event.counts for event in result.events] for result in results]
    assert paths[0] == paths[1] == paths[2]
    assert len(paths[0]) > 5


def test_search_loop_stops_at_budget_when_strategy_is_unbounded():
    backend = FakeBackend("empty")
    history = SearchHistory(max_passes=7)

    def propose_seeds():
        yield propose_baseline(backend, "9 cats")
        while True:
            yield propose_next_seed(history)

    best = run_search_loop(Evaluator(backend, FakeCounter()), history, propose_seeds())
    assert [event.stage for event in history.events] == ["start"] + ["seed"] * 6
    assert backend.pass_count == 7
    assert history.last.candidate.seed == 6
    assert best.results


@pytest.mark.parametrize(("fault", "note"), [("no backward", "simulated"), ("NaN scores", "NaN"), ("NaN image", "NaN")])
def test_search_continues_with_note_when_fault_is_recoverable(fault, note):
    result = run_fake_search(FakeBackend("empty", fault=fault), budget=60)
    assert note in result.summary
    assert result.cost >= 58


def test_search_result_is_independent_of_free_memory():
    faults = ("", "low memory", "very low memory")
    results = [run_fake_search(FakeBackend("constant", fault=fault), "14 cats", seed=3) for fault in faults]
    assert "noise gradient" in get_strategies(results[0])
    assert all(torch.equal(result.best.image, results[0].best.image) and not result.notes for result in results)


@pytest.mark.parametrize(("fault", "error"), [("no memory", torch.OutOfMemoryError), ("shape error", RuntimeError)])
def test_search_raises_when_gradient_error_is_unexpected(fault, error):
    with pytest.raises(error):
        run_fake_search(FakeBackend("empty", fault=fault), budget=60)


def test_search_falls_back_to_vae_when_preview_decoder_disagrees():
    results = [
        run_fake_search(FakeBackend(fault="lossy preview", has_preview_decoder=True), f"{n} cats", seed=n)
        for n in range(5, 25)
    ]
    assert sum(result.verified for result in results) >= 19
    assert any("preview decoder" in note for result in results for note in result.notes)


def test_search_ends_after_two_passes_when_token_matches_seed():
    cold_start = run_fake_search(FakeBackend("constant"), "14 cats", seed=3)
    warm_start = run_fake_search(FakeBackend("constant"), "14 cats", tokens=[cold_start.token], seed=3)
    assert cold_start.token.noise is not None
    assert warm_start.verified
    assert warm_start.cost == 2


def test_ioco_stops_when_count_is_verified():
    successes = [result for result in search_count_range(range(3, 13), method="paper") if result.verified]
    assert successes
    assert all(result.events[-1].counts == result.token.prompt.counts and result.cost < 148 for result in successes)


@pytest.mark.parametrize(
    "text",
    [
        "a photo of 7 apples",
        pytest.param("a sketch of 20 birds", marks=pytest.mark.slow),
        "a cartoon of 3 cats and 2 dogs",
        pytest.param("one car", marks=pytest.mark.slow),
    ],
)
def test_exact_matches_evaluator_on_demo(loader, demo_evaluator, text):
    prompt = parse_prompt(text)
    result = search_on_demo(loader, text, TokenSearchConfig())
    evaluation = demo_evaluator.evaluate_image(result.best.image, prompt.nouns)
    assert result.verified
    assert not evaluation.artifact
    assert evaluation.counts == prompt.counts


@pytest.mark.slow
def test_ioco_memory_is_constant_from_step_2_to_step_50(loader):
    allocated_mib = []

    def record_memory(event):
        if event.used_budget in (7, 151):
            gc.collect()
            tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor and not item.is_sparse]
            storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu"]
            allocated_mib.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 2**20)

    config = TokenSearchConfig("paper", budget=999, ioco=IocoConfig(max_stale_iterations=50))
    search_on_demo(loader, "a photo of 90 apples", config, on_progress=record_memory)
    assert allocated_mib[1] - allocated_mib[0] < 4  # a few images; one step's graph is over 50 MiB


@pytest.mark.parametrize("method", ["paper", pytest.param("paper-static", marks=pytest.mark.slow)])
def test_ioco_halves_count_error_on_demo(loader, method):
    results = [search_on_demo(loader, "a photo of 7 apples", TokenSearchConfig(method, seed)) for seed in range(4)]
    baseline_error = sum(get_absolute_error(result.baseline) for result in results)
    assert sum(get_absolute_error(result.best) for result in results) <= baseline_error / 2
    best_result = min(results, key=lambda result: (not result.verified, get_absolute_error(result.best)))
    assert best_result.token.format_prompt(["t"]) == "a photo of embedding:t 7 apples"
