"""Saves results and tokens under new names. Nothing is overwritten, and a failed save leaves no file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..core.file_io import sanitize_name, write_numbered_files
from ..core.image_io.tensors import encode_png, to_array
from ..core.reporting import MAX_STEM_LENGTH, create_metadata, get_file_stem
from ..core.results import PipelineResult, ProgressEvent
from ..core.search.render_cache import delete_render_caches
from ..core.tokens.file import encode_token_files, get_embedding_names
from ..core.tokens.token import Token
from ..core.visualization import draw_comparison, draw_training_chart
from .options import PathInput

MAX_SOURCE_NAME_LENGTH = 24  # its last characters are kept, since they number a series


@dataclass(frozen=True)
class SavedFiles:
    images: dict[str, Path]  # by JSON field: "image", "sheet" and "mask", or "chart"
    token_files: list[Path]
    prompts: list[str]  # for each token, its prompt with embedding:name in it


def save_result(result: PipelineResult, output_directory: PathInput, *, source_name: str = "") -> SavedFiles:
    """Save the image with its summary as metadata, a comparison image, and the mask or the token if there is one.

    An edited file keeps its bit depth, color space and metadata. An unverified result says so in its name.
    `source_name`, such as the input file's stem, follows the targets in the names: 7_apples_photo_00001.png.
    """
    source_image = result.source_image
    metadata = create_metadata(result)
    if source_image and result.changed_mask is not None:
        channels = to_array(result.best.image)
        image = source_image.encode_edit(channels, result.changed_mask.numpy(), metadata, result.best.margins)
    else:
        image = encode_png(result.image, count_token=[metadata])
    images = {"image": image, "sheet": encode_png(draw_comparison(result))}
    if result.changed_mask is not None:
        images["mask"] = encode_png(Image.fromarray((result.changed_mask > 0).byte().numpy() * 255))
    name = get_file_stem(result.best.counts.request, verified=result.verified)
    if source_name:
        suffix = sanitize_name(source_name[-MAX_SOURCE_NAME_LENGTH:])[-MAX_SOURCE_NAME_LENGTH:]
        prefix = sanitize_name(str(result.best.counts.request))[: MAX_STEM_LENGTH - len(suffix) - 1]
        name = f"{prefix}_{suffix}" if result.verified else f"{prefix}_{suffix}_unverified"
    return _save_files(Path(output_directory), name, images, [result.token] if result.token else [])


def save_tokens(
    tokens: Sequence[Token], output_directory: PathInput, *, name: str = "", events: Sequence[ProgressEvent] = ()
) -> SavedFiles:
    """Save `tokens` as embeddings, with a loss chart of the training's `events`, and delete their render cache."""
    prompt = tokens[0].prompt
    name = name or (prompt.nouns[0] if len(tokens) > 1 else str(prompt))
    images = {"chart": encode_png(draw_training_chart(events))} if events else {}
    saved_files = _save_files(Path(output_directory), name, images, tokens)
    delete_render_caches(tokens)
    return saved_files


def _save_files(directory: Path, name: str, images: dict[str, bytes], tokens: Sequence[Token]) -> SavedFiles:
    def encode_files(stem: str) -> dict[str, bytes]:
        files = {f"{stem}.png" if key == "image" else f"{stem}_{key}.png": data for key, data in images.items()}
        return files | encode_token_files(tokens, stem)

    stem, paths = write_numbered_files(directory, name, encode_files)
    prompts = map(Token.format_prompt, tokens, get_embedding_names(tokens, stem))
    return SavedFiles(dict(zip(images, paths, strict=False)), paths[len(images) :], list(prompts))
