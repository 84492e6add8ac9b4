"""`bench fix`: edits images of a known count to a few objects more or fewer, and scores the results."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

from PIL import Image

from ...core.device import get_rank
from ...core.errors import InvalidInputError
from ...core.file_io import write_atomic
from ...core.image_io.tensors import encode_png, read_image, to_array, to_tensor
from ...core.pipelines.configs import EditConfig
from ...core.pipelines.fix import run_fix
from ...core.prompts.morphology import format_count
from ...core.prompts.parser import parse_prompt
from ...core.prompts.request import CountRequest
from ...core.visualization import draw_grid
from ...counters.types import ImageCounts
from .counts import create_baseline_backend, run_baseline
from .datasets import DEFAULT_CASE_COUNT, Case, create_suite, read_labels
from .harness import BenchmarkContext, Record, compute_mean, draw_tile, encode_thumbnail, load_records

THUMBNAIL_SIZE = 384
CONTACT_SHEET_ROWS = 10
LABELED_DELTAS = (-2, -1, 1, 2)  # all of them for each labeled image, as long as one object remains
GENERATED_DELTAS = (-1, 1, -2, 2, -3, 3)  # one for each generated image, in turn


@dataclass(frozen=True)
class FixCase(Case):
    name: str
    deltas: Sequence[int]
    file: Path | None = None  # None generates the unmodified prompt's image, including its artifacts
    count: int | None = None  # None is the evaluator's count


def run_fix_benchmark(context: BenchmarkContext) -> Record:
    """An image is `sound` if the evaluator counted it correctly, with no artifact, before any edit."""
    cases = _create_cases(context)
    noun_groups = [case.prompt.subjects for case in cases]
    context.validate_evaluator(noun_groups)
    case_keys = [(case.name, case.prompt.text, case.seed, case.count) for case in cases]
    directory = context.create_record_directory(context.get_fingerprint(noun_groups), case_keys)
    jobs = [(directory / f"{index}.json", partial(_measure_case, context, case)) for index, case in enumerate(cases)]
    records = load_records(jobs, unit="image")
    if get_rank() == 0:
        for page, start in enumerate(range(0, len(records), CONTACT_SHEET_ROWS), start=1):
            grid = draw_grid([_draw_tiles(record) for record in records[start : start + CONTACT_SHEET_ROWS]])
            write_atomic(directory / f"contact_sheet_{page}.png", encode_png(grid))
    sound_edits = [edit for record in records if record["sound"] for edit in record["edits"]]
    rows = [
        _summarize_edits("all", [edit for record in records for edit in record["edits"]]),
        _summarize_edits("sound", sound_edits),
        _summarize_edits("sound, fewer", [edit for edit in sound_edits if not edit["more"]]),
        _summarize_edits("sound, more", [edit for edit in sound_edits if edit["more"]]),
    ]
    return {"rows": rows, "contact_sheet": str(directory / "contact_sheet_1.png")}


def _create_cases(context: BenchmarkContext) -> list[FixCase]:
    options = context.options
    case_count = context.get_case_count()
    cases = []
    if options.directory:
        labels = [label for label in read_labels(options.directory, options.labels) if label.is_unambiguous]
        labels = labels[: case_count or None]
        if not labels or any(label.exemplar_box for label in labels):
            raise InvalidInputError("--judge counts by noun, so the labels need clear rows, none with `like`.")
        for label in labels:
            prompt = parse_prompt(f"a photo of {format_count(max(label.count, 1), label.noun)}")
            deltas = [delta for delta in LABELED_DELTAS if label.count + delta > 0]
            cases.append(FixCase(prompt, options.seed, label.file.name, deltas, file=label.file, count=label.count))
    elif options.model:
        suite = create_suite("demo" if context.is_demo else "coco", case_count or DEFAULT_CASE_COUNT, options.seed)
        for case, delta in zip(suite, cycle(GENERATED_DELTAS)):
            cases.append(FixCase(case.prompt, case.seed, f"{case.prompt.text}, seed {case.seed}", [delta]))
    else:
        raise InvalidInputError("Give a directory of labeled images, or a --model to generate some.")
    return cases


def _measure_case(context: BenchmarkContext, case: FixCase) -> Record:
    nouns = case.prompt.subjects
    counter = context.load_counter(nouns)
    if case.file:
        image, _ = read_image(case.file)
    else:
        baseline_backend = create_baseline_backend(context.backend)
        image = run_baseline("plain", baseline_backend, counter, case, budget=1).best.image.cpu()
    before = context.evaluator.evaluate_image(image, nouns)
    count = before.counts[0] if case.count is None else case.count

    # All edits of the image share its count and its masks.
    results = counter.count_objects(image, nouns)
    boxes = results[0].detections.boxes
    get_masks = cache(lambda: context.loader.load_segmenter().segment_boxes(image, boxes, lambda: None))
    loader = copy(context.loader)
    vars(loader)["load_segmenter"] = lambda: SimpleNamespace(segment_boxes=lambda *_: get_masks())

    edits = []
    for delta in case.deltas:
        target_count = count + delta if count + delta > 0 else count - delta
        request = CountRequest(nouns, (target_count,))
        result = run_fix(
            to_tensor(to_array(image)),
            request,
            loader=loader,
            counter_config=context.loss_config.counter,
            backend=context.backend if context.options.model else None,
            prompt=parse_prompt(case.prompt.text, count=target_count, noun=case.prompt.nouns[0]),
            config=EditConfig(seed=case.seed),
            baseline_counts=ImageCounts(request, results),
        )
        after = context.evaluator.evaluate_image(result.best.image, nouns)
        edit = {
            "wanted": target_count,
            "more": target_count > count,
            "judged": after.counts[0],
            "flaw": after.artifact,
            "read_before": result.baseline.counts.count,
            "verified": result.verified,
            "refusal": result.failure_reason,
            "passes": result.cost,
            "picture": encode_thumbnail(result.best.image, THUMBNAIL_SIZE),
        }
        edits.append(edit)
    is_sound = before.counts[0] == count and not before.artifact
    thumbnail = encode_thumbnail(image, THUMBNAIL_SIZE)
    return {"name": case.name, "count": count, "sound": is_sound, "picture": thumbnail, "edits": edits}


def _is_success(edit: Record) -> bool:
    return edit["judged"] == edit["wanted"] and not edit["flaw"]


def _summarize_edits(subset: str, edits: Sequence[Record]) -> Record:
    verified = [edit for edit in edits if edit["verified"]]
    return {
        "pictures": subset,
        "edits": len(edits),
        "exact": compute_mean(map(_is_success, edits)),
        "right_count": compute_mean(edit["judged"] == edit["wanted"] for edit in edits),
        "refused": compute_mean(bool(edit["refusal"]) for edit in edits),
        "exact_if_edited": compute_mean(_is_success(edit) for edit in edits if not edit["refusal"]),
        "verified": compute_mean(edit["verified"] for edit in edits),
        "false_verified": compute_mean(not _is_success(edit) for edit in verified),
        "verified_miscounted": compute_mean(edit["judged"] != edit["wanted"] for edit in verified),
        "passes": compute_mean(edit["passes"] for edit in edits),
        "refusals": dict(Counter(edit["refusal"] for edit in edits if edit["refusal"])),
    }


def _draw_tiles(record: Record) -> list[Image.Image]:
    tiles = [draw_tile(record, f"{record['count']} in {record['name']}"[:32])]
    for edit in record["edits"]:
        caption = f"{edit['judged']} of {edit['wanted']} {edit['flaw']} {'refused' if edit['refusal'] else ''}"
        tiles.append(draw_tile(edit, caption, _is_success(edit)))
    return tiles
