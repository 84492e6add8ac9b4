"""The token file: a standard embedding with string metadata. docs/token-file.md specifies the format."""

import base64
import json
import re
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import cast, get_args

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save

from ..errors import InvalidInputError, get_first_line
from ..prompts.prompt import Prompt, Target
from ..prompts.vocabulary import COLOR_NAMES
from ..sampler_config import TOKEN_SAMPLERS, SamplerConfig
from ..validation import MAX_COUNT, MAX_SEED, validate_choice, validate_range
from .token import Slot, SlotPosition, Token

FORMAT_VERSION = 2
ENCODER_KEYS = ("clip_l", "clip_g", "clip_h")
_PARSE_ERRORS = (LookupError, TypeError, ValueError, OverflowError, RuntimeError, SafetensorError)
_RESULT_TYPES = {"summary": str, "verified": bool, "mae": Real, "plain_mae": Real}

Metadata = dict[str, str]


@dataclass(frozen=True)
class TokenSet:
    tokens: list[Token]  # the opened file's token, then the rest of its set
    paths: list[Path]  # of the first token's parts
    missing_members: list[str]  # the counts, such as "12", whose files are missing or damaged


def _get_member_name(token: Token) -> str:
    return "-".join(map(str, token.prompt.counts))


def get_embedding_names(tokens: Sequence[Token], stem: str) -> list[list[str]]:
    """Return a name per slot for every token. An embedding fills one position in a prompt, so a slot is a file."""

    def get_name(token: Token, slot: Slot) -> str:
        name = f"{stem}_n{_get_member_name(token)}" if len(tokens) > 1 else stem
        if slot.position == "style":
            return f"{name}_style"
        return f"{name}_{slot.target_index + 1}" if slot.target_index else name

    return [[get_name(token, slot) for slot in token.slots] for token in tokens]


def encode_token_files(tokens: Sequence[Token], stem: str) -> dict[str, bytes]:
    """Return the contents of the files of `tokens`, by file name."""
    files = {}
    set_metadata = {"group": uuid.uuid4().hex, "members": json.dumps(list(map(_get_member_name, tokens)))}
    for token, names in zip(tokens, get_embedding_names(tokens, stem), strict=True):
        if not all(tensor is None or tensor.isfinite().all() for tensor in (*token.vectors, token.noise)):
            raise InvalidInputError("The token holds NaN or infinite values, so it was not saved. Search again.")
        for part_index, (vectors, name) in enumerate(zip(token.vectors, names, strict=True)):
            columns = vectors.detach().float().cpu().split(list(token.widths.values()), dim=1)
            tensors = {key: column.contiguous().clone() for key, column in zip(token.widths, columns, strict=True)}
            files[f"{name}.safetensors"] = save(tensors, set_metadata | _create_metadata(token, part_index, names))
    return files


def _create_metadata(token: Token, part_index: int, names: Sequence[str]) -> Metadata:
    slot = token.slots[part_index]
    targets = token.prompt.targets
    metadata = {
        "count_token_format": FORMAT_VERSION,
        "count": targets[slot.target_index].count,
        "noun": targets[slot.target_index].noun,
        "place": slot.position,
        "prompt": token.prompt.text,
        "ready_prompt": token.format_prompt(names),
        "method": token.method,
        "seed": token.seed,
        "result": json.dumps(token.result, allow_nan=False),
        "targets": json.dumps([[target.count, target.noun, *target.span] for target in targets]),
        "colours": json.dumps([target.color for target in targets]),
        "target": slot.target_index,
        "part": part_index,
        "parts": len(token.slots),
    }
    if config := token.sampler_config:
        metadata |= {key: getattr(config, key) for key in ("width", "height", "steps", "scheduler", "model")}
        metadata |= {"sampler": config.sampler or TOKEN_SAMPLERS[0], "sigmas": json.dumps(config.sigmas)}
    if token.noise is not None and part_index == 0:  # as text, so that ComfyUI finds no tensor but the embedding
        metadata["noise"] = base64.b64encode(save({"noise": token.noise.contiguous()})).decode()
    return {key: str(value) for key, value in metadata.items()}


def load_tokens(path: Path) -> TokenSet:
    """Load the token at `path`, and those in the same directory that were saved with it."""
    if not path.is_file():
        raise InvalidInputError(f"There is no token file at {path}.")
    metadata = _read_metadata(path)
    siblings = sorted(path.parent.glob("*.safetensors"))
    try:
        parts_by_token: dict[str, dict[int, Path]] = defaultdict(dict)
        parts_by_token[metadata["targets"]][int(metadata["part"])] = path
        for sibling in siblings:
            with suppress(*_PARSE_ERRORS):
                if (other := _read_metadata(sibling))["group"] == metadata["group"]:
                    parts_by_token[other["targets"]].setdefault(int(other["part"]), sibling)
        parts = parts_by_token.pop(metadata["targets"])
        indices = range(int(metadata["parts"]))
        saved_names = zip(indices, _get_saved_names(metadata), strict=False)
        missing_files = [f"{name}.safetensors" for index, name in saved_names if index not in parts]
        tokens = [] if missing_files else [_read_token([parts[index] for index in indices])]
        members = _list_members(metadata, siblings)
    except _PARSE_ERRORS as error:
        raise InvalidInputError(f"{path.name} is damaged ({get_first_line(error)}). Copy or save it again.") from error
    if missing_files:
        raise InvalidInputError(
            f"{path.name} is one of {len(indices)} files that work together. "
            f"Put an intact copy of {' and '.join(missing_files)} in the same directory."
        )
    for other_parts in parts_by_token.values():
        with suppress(*_PARSE_ERRORS):
            tokens.append(_read_token([other_parts[index] for index in indices]))
    missing_members = [member for member in members if member not in map(_get_member_name, tokens)]
    return TokenSet(tokens, [parts[index] for index in indices], missing_members)


def _read_metadata(path: Path) -> Metadata:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InvalidInputError(f"{path.name} is truncated, or not a safetensors file. Copy it again.") from error
    if "count_token_format" not in metadata:
        raise InvalidInputError(
            f"{path.name} is an ordinary embedding, or another file that Count Token did not save, so it has no count. "
            f"To use an embedding, write embedding:{path.stem} in the prompt."
        )
    if (version := metadata["count_token_format"]) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InvalidInputError(f"{path.name} has format {version}. Update Count Token to read it.")
    return metadata


def _get_saved_names(metadata: Metadata) -> list[str]:
    """Return the names that the token's parts were saved under, without the user's embeddings in the prompt."""
    all_names, user_names = (re.findall(r"embedding:([\w-]+)", metadata[key]) for key in ("ready_prompt", "prompt"))
    return [name for name in all_names if name not in user_names]


def _list_members(metadata: Metadata, siblings: Sequence[Path]) -> list[str]:
    """Return the member names of the saved set. Format 1 did not store them, so they come from the file names."""
    if "members" in metadata:
        return list(map(str, json.loads(metadata["members"])))
    prefix = re.fullmatch(r"(.+_\d{5,9}_n)[\d-]+(_\w+)?", _get_saved_names(metadata)[0])
    matches = [re.match(re.escape(prefix[1]) + r"([\d-]+)", path.name) for path in siblings] if prefix else []
    return list(dict.fromkeys(match[1] for match in matches if match))


def _validate_field(name: str, is_valid: object) -> None:
    if not is_valid:
        raise ValueError(f"`{name}` is invalid")


def _read_token(paths: Sequence[Path]) -> Token:
    """Read and validate one token from its parts' files."""
    part_metadata = [_read_metadata(path) for path in paths]
    part_tensors = [load_file(path) for path in paths]
    metadata = part_metadata[0]
    prompt = _parse_prompt(metadata)
    widths = {key: part_tensors[0][key].shape[-1] for key in ENCODER_KEYS if key in part_tensors[0]}
    for key, width in widths.items():
        _validate_field(key, all(part[key].is_floating_point() for part in part_tensors))
        _validate_field(key, all(part[key].shape[1:] == (width,) for part in part_tensors))
    vectors = tuple(torch.cat([part[key].float() for key in widths], dim=1) for part in part_tensors)
    _validate_field("vectors", all(vector.numel() and vector.isfinite().all() for vector in vectors))
    slots = tuple(Slot(cast(SlotPosition, part["place"]), int(part["target"])) for part in part_metadata)
    _validate_field("place", all(slot.position in get_args(SlotPosition) for slot in slots))
    _validate_field("target", all(0 <= slot.target_index < len(prompt.targets) for slot in slots))
    seed = int(metadata["seed"])
    validate_range("seed", seed, 0, MAX_SEED)
    result = json.loads(metadata["result"])
    _validate_field("result", isinstance(result, dict))
    _validate_field("result", all(isinstance(result[key], cls) for key, cls in _RESULT_TYPES.items() if key in result))
    noise = load(base64.b64decode(metadata["noise"]))["noise"] if "noise" in metadata else None
    if noise is not None:
        _validate_field("noise", noise.is_floating_point() and noise.ndim == 4 and noise.shape[:2] == (1, 4))
        noise = noise.float()
        _validate_field("noise", noise.isfinite().all())
    sampler_config = _parse_sampler_config(metadata) if "sigmas" in metadata else None
    return Token(prompt, slots, vectors, widths, metadata["method"], seed, result, noise, sampler_config)


def _parse_prompt(metadata: Metadata) -> Prompt:
    entries = json.loads(metadata["targets"])
    _validate_field("targets", entries and all(list(map(type, entry)) == [int, str, int, int] for entry in entries))
    colors = json.loads(metadata["colours"]) if "colours" in metadata else [""] * len(entries)  # not in format 1
    _validate_field("colours", len(colors) == len(entries) and all(color in ("", *COLOR_NAMES) for color in colors))
    text = metadata["prompt"]
    targets = []
    for (count, noun, start, end), color in zip(entries, colors, strict=True):
        _validate_field("targets", 0 <= count <= MAX_COUNT and noun.strip() and 0 <= start < end <= len(text))
        targets.append(Target(count, noun, (start, end), color=color))
    return Prompt(text, tuple(targets))


def _parse_sampler_config(metadata: Metadata) -> SamplerConfig:
    width, height, steps = (int(metadata[key]) for key in ("width", "height", "steps"))
    sampler, scheduler, model = (metadata[key] for key in ("sampler", "scheduler", "model"))
    sigmas = tuple(map(float, json.loads(metadata["sigmas"])))
    _validate_field("width", width)
    _validate_field("height", height)
    _validate_field("steps", steps == len(sigmas) - 1 > 0)
    validate_choice("sampler", sampler, TOKEN_SAMPLERS)
    return SamplerConfig(width, height, steps, sampler=sampler, sigmas=sigmas, scheduler=scheduler, model=model)
