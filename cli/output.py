"""What a command returns, shows while it runs, and writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.file_io import ensure_writable

if TYPE_CHECKING:
    from ..core.results import PipelineResult, ProgressCallback, ProgressEvent

CommandOutput = tuple[dict[str, Any], str]  # the JSON data and the text
OUT_OF_MEMORY_MESSAGE = "Out of memory. Close other programs, or use a smaller image."


@contextmanager
def create_output_directory(directory: Path) -> Iterator[None]:
    """Create and validate `directory` ahead of a long job. If the job fails, remove the new directories, if empty."""
    new_directories = [path for path in (directory, *directory.parents) if not os.path.lexists(os.path.realpath(path))]
    try:
        ensure_writable(directory)
        yield
    except BaseException:
        for path in new_directories:
            with suppress(OSError):
                path.rmdir()
        raise


def save_command_result(result: "PipelineResult", output_directory: Path, source_name: str = "") -> CommandOutput:
    from ..api.export import save_result
    from ..core.search.reporting import format_reuse_instructions

    files = save_result(result, output_directory, source_name=source_name)
    token_paths = list(map(str, files.token_files))
    data: dict[str, Any] = {key: str(path) for key, path in files.images.items()}
    lines = [result.summary, *data.values(), *token_paths]
    data |= {"count": result.count, "verified": result.verified, "verdict": result.summary}
    data |= {"passes": result.cost, "denoiser_calls": result.denoiser_calls, "seconds": result.seconds}
    if result.token and (candidate := result.best.candidate):
        data |= {"token": token_paths[0], "tokens": token_paths, "prompt": files.prompts[0]}
        data |= {"seed": candidate.seed, "noise_moved": candidate.has_modified_noise}
        instructions = format_reuse_instructions(result.token, files.token_files[0].name)
        lines += [f"Prompt: {files.prompts[0]}", f"In ComfyUI, with the token in models/embeddings: {instructions}"]
    return data, "\n".join(lines)


@contextmanager
def show_progress(prefix: str = "") -> Iterator["ProgressCallback"]:
    """Yield a callback that shows a status line on a terminal, and a bar if the events have a budget."""
    from tqdm import tqdm

    with tqdm(bar_format="{desc} [{elapsed}]", unit="pass", leave=False, disable=None, delay=0.1) as bar:

        def update_bar(event: "ProgressEvent") -> None:
            from ..core.search.reporting import format_event

            if event.counts:
                bar.total = event.total_budget
                bar.bar_format = None
            bar.set_description_str(prefix + (format_event(event) if event.counts else event.stage))
            bar.update(event.used_budget - bar.n)

        yield update_bar
