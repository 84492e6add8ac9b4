"""Count Sampler's strategies. Each `plan_` function returns the work to do next, or None if it does not apply.

To add a strategy, write such a function and list it in STRATEGIES.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean

from torchvision.ops import box_iou

from ...counters.boxes import compute_row_max
from ..editing.compositing import MAX_OBJECT_SIZE, Canvas, LayoutConfig
from ..editing.cutouts import Cutout
from ..editing.patch import resize_array
from ..editing.planner import EditConstraints
from ..errors import EditError, InvalidInputError
from ..prompts.rewrite import create_background_prompt, rewrite_counts
from ..prompts.variants import BACKGROUND_VARIANT, PromptVariant
from ..reporting import format_rewrite
from ..results import Attempt, GenerationParams
from ..search.number_line import propose_prompt_numbers
from ..validation import MAX_COUNT, MAX_SEED
from .arrange import OBJECT_PROMPT_COUNTS, Arranger
from .fix import propose_edit
from .inpainting import InpaintPrompts
from .sampler_state import SamplerState, Work, get_edit_tolerance, get_rank, get_total_error

MAX_EARLY_REWRITES = 3  # before arranging, including aborted ones
MAX_EARLY_FINISHED_RENDERS = 2  # before arranging, including the baseline
MAX_IGNORED_REWRITES = 2  # that leave the baseline's layout unchanged
LIKELY_REWRITE_RADIUS = 2
SAME_LAYOUT_IOU_THRESHOLD = 0.9


def plan_small_edit(state: SamplerState) -> Work | None:
    """Edit a render whose count is near. Its cost is already spent, so the tolerance is twice that of an abort."""
    for source in _iter_editable_renders(state):
        pairs = zip(source.counts.count_errors, state.request.target_counts, strict=True)
        if all(abs(error) <= 2 * get_edit_tolerance(target_count) for error, target_count in pairs):
            return _plan_edit(state, source)
    return None


def plan_early_rewrite(state: SamplerState) -> Work | None:
    """Try a few other numbers in the prompt before arranging."""
    finished_count = sum(attempt.latent is not None for attempt in state.renders)
    is_early = finished_count < MAX_EARLY_FINISHED_RENDERS and len(state.renders) <= MAX_EARLY_REWRITES
    return plan_rewrite(state) if is_early else None


def plan_arrange(state: SamplerState) -> Work | None:
    """Lay out the objects anew, once."""
    if not _get_reserved_arrange_steps(state):
        return None
    params = next(_iter_rewrites(state), None) or _find_nearest_render(state)[1]
    noun_indices = [index for index, count in enumerate(state.prompt.counts) if count]
    object_variants = [PromptVariant("object", numbers) for numbers in product(noun_indices, OBJECT_PROMPT_COUNTS)]
    variants = [*_get_variants(state, params), BACKGROUND_VARIANT, *object_variants]
    return Work("arrange", partial(_arrange_objects, state, params.text), variants)


def plan_new_seed(state: SamplerState) -> Work | None:
    """Render the nearest render's text on the next seed."""
    if not (state.config.allow_new_seeds and state.backend.starts_from_noise):
        return None
    tried_seeds = {attempt.params.seed for attempt in state.renders if attempt.params}
    seed = (state.backend.seed + len(tried_seeds)) % (MAX_SEED + 1)
    _, nearest_params = _find_nearest_render(state)
    return _plan_render(state, "seed", replace(nearest_params, seed=seed), stage=f"Sampling seed {seed}")


def plan_rewrite(state: SamplerState) -> Work | None:
    """Render with other numbers in the prompt."""
    params = next(_iter_rewrites(state), None)
    return _plan_render(state, "retype", params, stage=f"Sampling {format_rewrite(params)}") if params else None


def plan_large_edit(state: SamplerState) -> Work | None:
    """Edit a render with any count error."""
    source = next(_iter_editable_renders(state), None)
    return _plan_edit(state, source) if source else None


# The first that applies runs. They are ordered by cost, and by how much of the user's image they keep.
STRATEGIES: tuple[Callable[[SamplerState], Work | None], ...] = (
    plan_small_edit,
    plan_early_rewrite,
    plan_arrange,
    plan_new_seed,
    plan_rewrite,
    plan_large_edit,
)


def list_likely_variants(state: SamplerState) -> list[PromptVariant]:
    """Return the texts that the next few strategies may need: the rewrites around the next one, and an erasure."""
    if not state.needs_search:
        return []
    variants = [BACKGROUND_VARIANT] if state.config.allow_edit else []
    if params := next(_iter_rewrites(state), None):
        for index, number in enumerate(params.prompt_numbers):
            radius = LIKELY_REWRITE_RADIUS if state.baseline.counts.count_errors[index] else 0
            for other in range(max(1, number - radius), number + radius + 1) if number else ():
                numbers = (*params.prompt_numbers[:index], other, *params.prompt_numbers[index + 1 :])
                variants.append(PromptVariant("rewrite", numbers))
    return variants


def _get_variants(state: SamplerState, params: GenerationParams) -> list[PromptVariant]:
    return [] if params.text == state.prompt.text else [PromptVariant("rewrite", params.prompt_numbers)]


def _plan_edit(state: SamplerState, source: Attempt) -> Work:
    """Only an erasure uses the variant. But the pause for it is also when an editor gets the user's text encoder."""
    variants = [BACKGROUND_VARIANT] if state.editor or max(source.counts.count_errors) > 0 else []
    return Work("edit", partial(_edit_render, state, source), variants)


def _plan_render(state: SamplerState, strategy: str, params: GenerationParams, stage: str) -> Work | None:
    """Return a render that fits in the budget. It may be aborted only if another one can follow and be finished."""
    steps = state.backend.steps
    reserved_steps = _get_reserved_arrange_steps(state)
    if not state.budget.can_spend(steps + reserved_steps):
        return None
    is_last_before_arrange = reserved_steps > 0 and len(state.renders) >= MAX_EARLY_REWRITES
    can_abort = state.budget.can_spend(2 * steps + reserved_steps) and not is_last_before_arrange
    run = partial(state.render_candidate, strategy, params, stage=stage, can_abort=can_abort)
    return Work(strategy, run, _get_variants(state, params))


def _find_nearest_render(state: SamplerState) -> tuple[Attempt, GenerationParams]:
    """Return the latest render with the lowest count error, finished or aborted, and its parameters."""
    nearest = min(reversed(state.renders), key=get_total_error)
    assert nearest.params
    return nearest, nearest.params


def _iter_rewrites(state: SamplerState) -> Iterator[GenerationParams]:
    """Yield the untried numbers that the nearest render suggests, then others around them, on its seed."""
    if not (state.config.allow_rewrite and state.backend.can_rewrite_prompt and state.backend.starts_from_noise):
        return
    rewrites = [attempt for attempt in state.renders if attempt.strategy == "retype"]
    if sum(_has_same_layout(attempt, state.baseline) for attempt in rewrites) >= MAX_IGNORED_REWRITES:
        return
    nearest, params = _find_nearest_render(state)
    tried = {(attempt.params.text, attempt.params.seed) for attempt in state.renders if attempt.params}
    target_counts = state.prompt.counts
    # A count of 0 says little about how much higher the number must be.
    counts = [count or target // 2 for count, target in zip(nearest.counts.counts, target_counts, strict=True)]
    for numbers in propose_prompt_numbers(params.prompt_numbers, counts, target_counts, nearest.counts.count_errors):
        text = rewrite_counts(state.prompt, numbers)
        if (text, params.seed) not in tried:
            yield GenerationParams(text, numbers, params.seed)


def _has_same_layout(attempt: Attempt, other: Attempt) -> bool:
    """Return whether both have the same objects at the same positions."""
    return attempt.counts.counts == other.counts.counts and all(
        (compute_row_max(box_iou(first.detections.boxes, second.detections.boxes)) > SAME_LAYOUT_IOU_THRESHOLD).all()
        for first, second in zip(attempt.counts.results, other.counts.results, strict=True)
    )


def _has_half_of_objects(attempt: Attempt) -> bool:
    """Below half of a target count, an edit would be mostly copies, and one box may hold several objects."""
    pairs = zip(attempt.counts.counts, attempt.counts.request.target_counts, strict=True)
    return all(2 * count >= target_count for count, target_count in pairs)


def _iter_editable_renders(state: SamplerState) -> Iterator[Attempt]:
    """Yield the finished renders with a wrong count, best first, whose layout no edit was tried on."""
    if not state.config.allow_edit:
        return
    for attempt in sorted(state.renders, key=get_rank):
        is_tried = any(attempt is source or _has_same_layout(attempt, source) for source in state.edit_sources)
        if attempt.latent is not None and get_total_error(attempt) and _has_half_of_objects(attempt) and not is_tried:
            yield attempt


def _edit_render(state: SamplerState, source: Attempt) -> Attempt | None:
    assert source.params
    state.edit_sources.append(source)
    context = state.create_edit_context(source)
    constraints = EditConstraints()
    if (noise_mask := state.backend.get_noise_mask()) is not None:
        height, width = source.image.shape[-2:]
        constraints = EditConstraints(protected_mask=resize_array(noise_mask.numpy(), width, height) < 0.5)
    prompts = InpaintPrompts(addition=source.params.text, erasure=create_background_prompt(state.prompt))
    try:
        with state.budget.reserve(_get_reserved_arrange_steps(state)):
            edited, _ = propose_edit(source, context.source_image, constraints, prompts, context)
    except InvalidInputError as error:  # such as a failed download, which must not lose the baseline
        state.notes.append(f"An edit was not possible. {error}")
        return None
    except EditError as error:
        state.notes += [*context.notes, f"An edit was not possible, because {error}."]
        return None
    return context.create_candidate("edit", edited, edited.count_change)


def _get_reserved_arrange_steps(state: SamplerState) -> int:
    """Return the denoising steps for a background, an image of each target and one resampling at strength 0.5.

    It is 0 if arranging is disabled, has already run, does not fit in `config.budget`, or would exceed MAX_COUNT.
    """
    backend = state.backend
    steps = (1 + len(state.prompt.targets)) * backend.get_step_cost(1) + backend.get_step_cost(0.5)
    is_feasible = steps <= (state.config.budget - 1) * backend.steps and sum(state.prompt.counts) <= MAX_COUNT
    return steps if is_feasible and state.can_arrange and "arrange" not in state.tried_strategies else 0


def _arrange_objects(state: SamplerState, text: str) -> Attempt | None:
    """Arrange the best finished render's separate objects, and generate those of a noun that has none."""
    source = min((attempt for attempt in state.renders if attempt.latent is not None), key=get_rank)
    context = state.create_edit_context(source)
    arranger = Arranger(state.request, state.prompt, context)
    height, width = source.image.shape[-2:]

    def get_cutouts(noun_index: int) -> list[Cutout]:
        detections = source.counts.results[noun_index].detections
        is_usable = _has_half_of_objects(source)
        cutouts = arranger.extract_separate_cutouts(context.source_image, detections) if is_usable else []
        return cutouts or arranger.generate_cutouts(noun_index)

    try:
        cutouts = [get_cutouts(i) if target_count else [] for i, target_count in enumerate(state.prompt.counts)]
        size = fmean(cutout.length for noun_cutouts in cutouts for cutout in noun_cutouts) / min(height, width)
        layout = LayoutConfig(size=min(size, MAX_OBJECT_SIZE))
        collage, masks = arranger.create_layout(cutouts, Canvas(width, height), layout)
        arranged = arranger.resample_collage(collage, masks, text, maximize_strength=False)
    except InvalidInputError as error:
        state.notes.append(f"Arranging was not possible. {error}")
        return None
    return context.create_candidate("arrange", arranged, count_change=-sum(source.counts.count_errors))
