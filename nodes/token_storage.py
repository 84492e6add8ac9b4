"""Save Count Token and Load Count Token."""

import filecmp
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from comfy_api.latest import io

from .. import demo
from ..core.backends.comfy.models import ModelBoundSampler
from ..core.errors import InvalidInputError
from ..core.file_io import ensure_writable, sanitize_name, write_atomic, write_numbered_files
from ..core.reporting import get_file_stem
from ..core.sampler_config import TOKEN_SAMPLERS, TURBO_RESOLUTION, VAE_SCALE_FACTOR, SamplerConfig
from ..core.search.render_cache import delete_render_caches
from ..core.search.reporting import format_reuse_instructions, get_token_status
from ..core.tokens.file import encode_token_files, get_embedding_names, load_tokens
from ..core.tokens.token import Token
from ..counters.types import CountStatus
from .io_types import FILE_STEM_TOOLTIP, CountTokenType, SeededNoise, create_schema
from .model_paths import find_token_file, get_token_directory, list_token_files, walk_files
from .ui import create_node_output

PROMPT_TOOLTIP = "The prompt with embedding:name in it, for CLIP Text Encode. For a set, the first token's."
EMBEDDING_SUFFIXES = ("", ".safetensors", ".pt", ".bin")  # that ComfyUI tries after an embedding's name
ONE_STEP_SIGMAS = (14.614641, 0.0)  # SDTurboScheduler's on SDXL, SD 1.5 and SD 2
MAX_NAME_PREFIX_LENGTH = 32  # of `name`, when the counts are appended to it


@dataclass
class SavedTokens:
    stem: str
    paths: list[Path]
    is_complete: bool = True  # no file has been deleted


class SavedTokenRegistry:
    """Tracks which saved files still exist, because ComfyUI caches a node's result and would not save them again."""

    def __init__(self) -> None:
        self._saved_by_digest: dict[str, SavedTokens] = {}
        self._deletion_count = 0

    def count_deletions(self) -> int:
        """Check the files, and return the number of saves so far from which a file was deleted."""
        for saved in self._saved_by_digest.values():
            if saved.is_complete and not all(path.exists() for path in saved.paths):
                saved.is_complete = False
                self._deletion_count += 1
        return self._deletion_count

    def save_tokens(self, tokens: Sequence[Token], name: str) -> SavedTokens:
        """Write `tokens`, unless they are already saved under `name`.

        Other tokens never get a deleted token's stem, because ComfyUI may have cached a prompt that names it.
        """
        self.count_deletions()
        digest = _compute_digest(tokens, name)
        saved = self._saved_by_digest.get(digest)
        if saved is None or not saved.is_complete:
            reserved_names = [path.name for _, path in walk_files("embeddings")]
            reserved_names += [other.stem for key, other in self._saved_by_digest.items() if key != digest]
            stem, paths = write_numbered_files(
                get_token_directory(), name, lambda stem: encode_token_files(tokens, stem), reserved_names
            )
            saved = SavedTokens(stem, paths)
            self._saved_by_digest[digest] = saved
        delete_render_caches(tokens)
        return saved


def _compute_digest(tokens: Sequence[Token], name: str) -> str:
    digest = hashlib.sha256(repr((name, [replace(token, vectors=(), noise=None) for token in tokens])).encode())
    for token in tokens:
        for tensor in (*token.vectors, token.noise):
            if tensor is not None:
                digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


SAVED_TOKENS = SavedTokenRegistry()


def _choose_save_name(tokens: Sequence[Token], user_name: str, *, append_counts: bool) -> str:
    prompt = tokens[0].prompt
    if user_name and append_counts:
        return "_".join([sanitize_name(user_name)[:MAX_NAME_PREFIX_LENGTH], *map(str, prompt.counts)])
    if user_name:
        return user_name
    return get_file_stem(prompt, verified=not tokens[0].is_failure) if len(tokens) == 1 else prompt.nouns[0]


class SaveCountToken(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        name_tooltip = "A number is appended, and spaces and punctuation become underscores. Empty uses the count."
        return create_schema(
            node_id="SaveCountToken",
            display_name="Save Count Token",
            description="Saves a token as an embedding in output/embeddings. It never overwrites a file.",
            search_aliases=["save embedding", "export token", "textual inversion"],
            inputs=[
                CountTokenType.Input("token", tooltip="From Count Search or Count Token Trainer."),
                io.String.Input("name", default="", tooltip=name_tooltip),
            ],
            outputs=[io.String.Output("prompt", is_output_list=True, tooltip=PROMPT_TOOLTIP)],
            is_input_list=True,  # to distinguish a list of counts from a single count
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return SAVED_TOKENS.count_deletions()

    @classmethod
    def execute(cls, token: list[list[Token]], name: list[str]) -> io.NodeOutput:
        has_several_counts = len({tokens[0].prompt.counts for tokens in token}) > 1
        first_prompts = []
        messages = []
        for index in range(max(len(token), len(name))):  # as in ComfyUI, the shorter list repeats its last item
            tokens = token[min(index, len(token) - 1)]
            user_name = name[min(index, len(name) - 1)].strip()
            save_name = _choose_save_name(tokens, user_name, append_counts=has_several_counts)
            saved = SAVED_TOKENS.save_tokens(tokens, save_name)
            embedding_names = get_embedding_names(tokens, saved.stem)
            prompts = [member.format_prompt(names) for member, names in zip(tokens, embedding_names, strict=True)]
            lines = [
                "Saved in output/embeddings. Use it as:",
                *prompts,
                *(member.format_description() for member in tokens),
                format_reuse_instructions(tokens[0], saved.paths[0].name),
            ]
            first_prompts.append(prompts[0])
            messages.append(("\n".join(lines), get_token_status(tokens)))
        return create_node_output(first_prompts, messages=messages)


def _has_unique_name(path: Path) -> bool:
    """Return whether `embedding:<stem of path>` is valid in a prompt and can only load this file's content.

    ComfyUI looks a name up in every embeddings directory and subdirectory, in no fixed order, and takes the first file.
    """
    if not re.fullmatch(r"[\w.-]+", path.stem):
        return False
    file_names = {(path.stem + suffix).casefold() for suffix in EMBEDDING_SUFFIXES}
    matching_paths = (other for _, other in walk_files("embeddings") if other.name.casefold() in file_names)
    return all(filecmp.cmp(path, other, shallow=False) for other in matching_paths)


def _ensure_unique_name(path: Path) -> str:
    """Return the stem of `path` if it is unique, or else that of a copy that is named after its content."""
    if _has_unique_name(path):
        return path.stem
    data = path.read_bytes()
    stem = f"{sanitize_name(path.stem)}_{hashlib.sha256(data).hexdigest()[:10]}"
    copy_path = get_token_directory() / "copies" / f"{stem}.safetensors"
    if not copy_path.exists():
        ensure_writable(copy_path.parent)
        write_atomic(copy_path, data)
    return stem


def _infer_sampler_config(token: Token) -> SamplerConfig:
    """Return SDXL-Turbo's settings, at the size of `token.noise` if it is set. Format 1 stores no settings."""
    height = width = TURBO_RESOLUTION
    if token.noise is not None:
        height, width = (VAE_SCALE_FACTOR * size for size in token.noise.shape[-2:])
    return SamplerConfig(width=width, height=height, sigmas=ONE_STEP_SIGMAS)


class LoadCountToken(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        file_tooltip = "Any one file of a token, a pair or a set."
        return create_schema(
            node_id="LoadCountToken",
            display_name="Load Count Token",
            description="Loads a saved token with the settings that reproduce its image, and shows its result.",
            search_aliases=["load embedding", "reuse token", "reproduce", "textual inversion"],
            inputs=[io.Combo.Input("file", options=list(list_token_files()), tooltip=file_tooltip)],
            outputs=[
                CountTokenType.Output("token", tooltip="For Count Token Inject."),
                io.String.Output("prompt", tooltip=PROMPT_TOOLTIP),
                io.Noise.Output("noise", tooltip="The noise of the image that the token was searched on."),
                io.Sampler.Output(
                    "sampler", tooltip="That image's sampler. It rejects another model than the token's."
                ),
                io.Sigmas.Output("sigmas", tooltip="That image's sigmas."),
                io.Latent.Output("latent", tooltip="An empty latent of that image's size."),
                io.String.Output("name", tooltip=FILE_STEM_TOOLTIP),
            ],
            is_output_node=True,  # so that it can run alone, to show the prompt
        )

    @classmethod
    def fingerprint_inputs(cls, file: str | None = None) -> Any:
        """Cover the directory's other files, which may belong to the set, and any embedding with the same name.

        A new NaN object equals no earlier fingerprint, so the node then runs, and reports the error or writes the copy.
        `math.nan` would not do, because containers compare their items by identity first.
        """
        try:
            path = find_token_file(file or "")
            has_unique_names = all(map(_has_unique_name, load_tokens(path).paths))
        except InvalidInputError:
            return float("nan")
        if not has_unique_names:
            return float("nan")
        return sorted((sibling.name, sibling.stat().st_mtime_ns) for sibling in path.parent.glob("*.safetensors"))

    @classmethod
    def execute(cls, file: str) -> io.NodeOutput:
        token_set = load_tokens(find_token_file(file))
        token = token_set.tokens[0]
        stems = [_ensure_unique_name(path) for path in token_set.paths]
        prompt_text = token.format_prompt(stems)
        sorted_tokens = sorted(token_set.tokens, key=lambda member: member.prompt.counts)
        lines = [prompt_text, *(member.format_description() for member in sorted_tokens)]
        lines.append(format_reuse_instructions(token, file))
        if stems != [path.stem for path in token_set.paths]:
            lines.append("The prompt names a copy, because this file's name does not identify it in a prompt.")
        if token_set.missing_members:
            missing_members = ", ".join(token_set.missing_members)
            lines.append(f"This set's files for {missing_members} are missing or damaged. Put them in its directory.")

        # A format 1 token for the demo was made on the weights of 0.1.0, which have been replaced.
        is_outdated = token.sampler_config is None and token.widths == demo.TEXT_ENCODER_WIDTHS
        has_warning = token_set.missing_members or is_outdated or any(member.is_failure for member in sorted_tokens)
        sampler_config = token.sampler_config or _infer_sampler_config(token)
        return create_node_output(
            token_set.tokens,
            prompt_text,
            SeededNoise(token.seed, token.noise),
            ModelBoundSampler(sampler_config.sampler or TOKEN_SAMPLERS[0], sampler_config.model),
            torch.tensor(sampler_config.sigmas),
            {"samples": torch.zeros(sampler_config.latent_shape)},
            get_file_stem(token.prompt, verified=token.is_searched and not (token.is_failure or is_outdated)),
            messages=[("\n".join(lines), CountStatus.FAILED if has_warning else None)],
        )
