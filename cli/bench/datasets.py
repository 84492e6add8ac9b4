"""The benchmarks' inputs: prompt suites, prompt files, label tables and generated collages."""

import csv
import io
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from random import Random

from PIL import Image, ImageOps

from ...core.errors import InvalidInputError
from ...core.prompts.lists import parse_box
from ...core.prompts.parser import parse_prompt
from ...core.prompts.prompt import Prompt, Target
from ...core.prompts.tokenizer import normalize_text
from ...core.validation import MAX_COUNT, MAX_SEED, validate_range
from ...counters.labels import COCO_LABELS
from ...demo import DEMO_NOUNS, DEMO_STYLES

SUITE_COUNTS = range(1, 26)
DEFAULT_CASE_COUNT = 100
FSC147_CLASSES = (Path(__file__).parent / "fsc147.txt").read_text().splitlines()  # Ranjan et al., CVPR 2021
# The papers' rule for selecting the classes that COCO has too.
COCO_CLASSES = [name for name in FSC147_CLASSES if {name, name.removesuffix("s")} & set(COCO_LABELS)]
BOOLEAN_CELLS = {"1": True, "true": True, "yes": True, "": True, "0": False, "false": False, "no": False}
# A collage of one noun also has some of the other, which must not be counted.
SIMILAR_NOUN_PAIRS = ("apples oranges", "cups bowls", "donuts apples", "bottles spoons", "birds boats", "people cows")
MAX_COLLAGE_COVERAGE = 0.4  # the fraction of the image that the objects' boxes may fill
Table = list[tuple[int, dict[str, str]]]  # each row's line number, and its cells by column name


@dataclass(frozen=True)
class Case:
    prompt: Prompt
    seed: int


@dataclass(frozen=True)
class Label:
    file: Path
    noun: str
    count: int
    min_count: int  # the plausible range
    max_count: int
    is_unambiguous: bool
    exemplar_box: list[float]  # around one object; empty to count by the noun
    prompt: str = ""  # that generated the image
    requested_count: int | None = None  # in that prompt


def create_template_prompt(style: str, count: int, noun: str, suffix: str = "") -> Prompt:
    """Return the papers' prompt, including "1 apples". It is not parsed, since some of their classes are not nouns."""
    prefix = f"a {style} of "
    span = (len(prefix), len(prefix) + len(str(count)))
    return Prompt(f"{prefix}{count} {noun}{suffix}", (Target(count, noun, span),))


def create_suite(name: str, case_count: int, seed: int) -> list[Case]:
    """Return `case_count` cases of the suite `name`, or all of them for 0."""
    rng = Random(seed)
    if name == "pairs":
        prompts = []
        for style in islice(cycle(DEMO_STYLES), case_count or DEFAULT_CASE_COUNT):
            subjects = " and ".join(f"{rng.randint(1, 8)} {noun}s" for noun in rng.sample(DEMO_NOUNS, 2))
            prompts.append(parse_prompt(f"a {style} of {subjects}"))
    elif name in ("demo", "many"):
        # Any 25 consecutive cases have every count, and any 32 have every noun in every style.
        scenes = [(style, f"{noun}s") for style in DEMO_STYLES for noun in DEMO_NOUNS]
        counts = SUITE_COUNTS if name == "demo" else range(26, 51)
        pairs = zip(cycle(rng.sample(scenes, len(scenes))), cycle(rng.sample(counts, len(counts))))
        prompts = [
            create_template_prompt(style, count, noun)
            for (style, noun), count in islice(pairs, case_count or DEFAULT_CASE_COUNT)
        ]
    else:
        nouns = FSC147_CLASSES if name == "fsc147" else COCO_CLASSES
        prompts = [create_template_prompt("photo", count, noun) for noun in nouns for count in SUITE_COUNTS]
        prompts = rng.sample(prompts, min(case_count, len(prompts))) if case_count else prompts
    return [Case(prompt, rng.randrange(2**32)) for prompt in prompts]


def read_cases(path: Path, case_count: int, seed: int) -> list[Case]:
    """Read GenEval's or CoCoCount's JSON, a table with a `prompt` column, or one prompt a line. `seed` is optional."""
    rng = Random(seed)
    cases = []
    for line_number, row in _read_prompt_rows(path)[: case_count or None]:
        location = f"{path} line {line_number}"
        case_seed = _parse_integer(row["seed"], location) if row.get("seed") else rng.randrange(2**32)
        try:
            validate_range("seed", case_seed, 0, MAX_SEED)
            cases.append(Case(parse_prompt(row["prompt"]), case_seed))
        except InvalidInputError as error:
            raise InvalidInputError(f"{location}: {error}") from error
    if not cases:
        raise InvalidInputError(f"{path} holds no prompts.")
    return cases


def _read_prompt_rows(path: Path) -> Table:
    if path.suffix.lower() in (".csv", ".tsv"):
        return _read_table(path, ["prompt"])
    text = _read_text(path)
    if path.suffix.lower() not in (".json", ".jsonl"):
        return [(number, {"prompt": line}) for number, line in enumerate(text.splitlines(), start=1) if line.strip()]
    try:
        is_array = text.lstrip().startswith("[")
        entries = json.loads(text) if is_array else [json.loads(line) for line in text.split("\n") if line.strip()]
        # The concatenation raises TypeError for a prompt that is not a string.
        rows = [{"prompt": entry["prompt"] + "", "seed": str(entry.get("seed", ""))} for entry in entries]
    except (ValueError, KeyError, TypeError) as error:
        message = f'{path} must hold JSON objects with a "prompt", as GenEval and CoCoCount do ({error}).'
        raise InvalidInputError(message) from error
    return list(enumerate(rows, start=1))


def read_labels(directory: Path, path: Path | None = None, extra_columns: Sequence[str] = ()) -> list[Label]:
    """Read the columns `file`, `noun` and `count`, and optionally `low`, `high`, `clear`, `like` and `prompt`."""
    path = path or directory / "labels.csv"
    labels = []
    for line_number, row in _read_table(path, ["file", "noun", "count", *extra_columns]):
        location = f"{path} line {line_number}"
        file = directory / row["file"].replace("\\", "/")
        if not file.is_file():
            raise InvalidInputError(f'{location}: there is no image "{row["file"]}" in {directory}.')
        count, low, high = (_parse_integer(row.get(key) or row["count"], location) for key in ("count", "low", "high"))
        flag = row.get("clear", "").lower()
        label = Label(
            file,
            noun=normalize_text(row["noun"]).lower(),
            count=count,
            min_count=low,
            max_count=high,
            is_unambiguous=BOOLEAN_CELLS[flag] if flag in BOOLEAN_CELLS else bool(_parse_integer(flag, location)),
            exemplar_box=parse_box(row["like"]) if row.get("like") else [],
            prompt=row.get("prompt", ""),
            requested_count=_parse_integer(row["requested"], location) if "requested" in extra_columns else None,
        )
        labels.append(label)
    if not labels:
        raise InvalidInputError(f"{path} lists no images.")
    return labels


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from error


def _to_column_names(cells: Sequence[str]) -> list[str]:
    return ["_".join(cell.lower().split()) for cell in cells]


def _read_table(path: Path, required_columns: Collection[str]) -> Table:
    """Return the rows below the first line that has `required_columns`, in any dialect that spreadsheets save."""
    text = _read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next((names for names in map(_to_column_names, reader) if set(required_columns) <= set(names)), [])
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InvalidInputError(f"{path} line {reader.line_num}: {error}.") from error
        if not header:
            continue
        if duplicate := next((name for name in header if name and header.count(name) > 1), None):
            raise InvalidInputError(f'{path} has two columns named "{duplicate}".')
        table = []
        for line_number, cells in rows:
            if any(cells[len(header) :]):
                raise InvalidInputError(
                    f'{path} line {line_number} has more cells than the header. Put text with "{delimiter}" in quotes.'
                )
            if any(cells) and _to_column_names(cells) != header:
                table.append((line_number, dict(zip(header, cells + [""] * len(header), strict=False))))
        return table
    raise InvalidInputError(f"{path} needs a header line with the columns {', '.join(required_columns)}.")


def _parse_integer(cell: str, location: str) -> int:
    """A spreadsheet may write 7 as "7.0" or "7,0". "7.000" is rejected, since it could be seven thousand."""
    digits, _, fraction = cell.replace(",", ".").partition(".")
    if not (digits.isdecimal() and len(digits) <= 20 and fraction in ("", "0", "00")):
        raise InvalidInputError(f'{location}: "{cell}" is not a non-negative integer.')
    return int(digits)


def write_collages(cutout_directory: Path, output_directory: Path, case_count: int, seed: int) -> None:
    """Write collages and their labels.csv. `cutout_directory` has a directory of transparent PNG files per noun."""
    cutouts = {
        directory.name: [Image.open(file).convert("RGBA") for file in sorted(directory.glob("*.png"))]
        for directory in cutout_directory.glob("*")
    }
    available_pairs = [pair for pair in map(str.split, SIMILAR_NOUN_PAIRS) if all(map(cutouts.get, pair))]
    ordered_pairs = [ordered for pair in available_pairs for ordered in (pair, pair[::-1])]
    if not ordered_pairs:
        raise InvalidInputError(
            f"{cutout_directory} needs a directory of PNG cut-outs for both nouns of a pair: "
            f"{', '.join(SIMILAR_NOUN_PAIRS)}."
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    rows = [("file", "noun", "count")]
    for index, (noun, distractor) in enumerate(islice(cycle(ordered_pairs), case_count)):
        rng = Random(f"{seed} {index}")
        count = round(2 + (MAX_COUNT - 2) * rng.random() ** 2)  # the median is 26
        objects = rng.choices(cutouts[noun], k=count)
        objects += rng.choices(cutouts[distractor], k=rng.randint(1, 1 + count // 5))
        file_name = f"collage_{seed}_{index}.jpg"
        draw_collage(rng, objects, 1024 if count > 12 else 640).save(output_directory / file_name, quality=92)
        rows.append((file_name, noun, str(count)))
    with (output_directory / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def draw_collage(rng: Random, cutouts: list[Image.Image], image_size: int) -> Image.Image:
    """Paste every cut-out once on a smooth background, at a random position, size and angle. No two boxes touch."""
    object_size = min(image_size / 4, image_size * math.sqrt(MAX_COLLAGE_COVERAGE / len(cutouts)))
    while True:
        gray_level = rng.randint(110, 235)
        color = [gray_level + rng.randint(-25, 20) for _ in range(3)]
        pixels = bytes(min(255, channel + rng.randint(-12, 12)) for _ in range(16) for channel in color)
        image = Image.frombytes("RGB", (4, 4), pixels).resize((image_size, image_size), Image.Resampling.BICUBIC)
        boxes: list[tuple[int, int, int, int]] = []
        for cutout in cutouts:
            scale = object_size * rng.uniform(0.8, 1.2) / math.sqrt(cutout.width * cutout.height)
            sprite = ImageOps.scale(ImageOps.mirror(cutout) if rng.random() < 0.5 else cutout, scale)
            sprite = sprite.rotate(rng.uniform(-12, 12), Image.Resampling.BICUBIC, expand=True)
            sprite = sprite.crop(sprite.getbbox())
            for _ in range(500):
                x, y = (rng.randint(0, max(0, image_size - length)) for length in sprite.size)
                right = x + sprite.width
                bottom = y + sprite.height
                if all(x > x1 + 2 or y > y1 + 2 or right < x0 - 2 or bottom < y0 - 2 for x0, y0, x1, y1 in boxes):
                    image.paste(sprite, (x, y), sprite)
                    boxes.append((x, y, right, bottom))
                    break
        if len(boxes) == len(cutouts):
            return image
        object_size *= 0.9
