"""Downloads files from the Hugging Face hub, with progress, cancellation and one error for every failure."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from threading import Event, Thread
from typing import Any, TypeVar

from .errors import DownloadError, get_first_line

DownloadCallback = Callable[[str, int, int], None]  # repository, received bytes, total bytes; may raise to cancel
Result = TypeVar("Result")
_on_progress: ContextVar[DownloadCallback] = ContextVar("on_progress", default=lambda *_: None)


@contextmanager
def watch_downloads(on_progress: DownloadCallback) -> Iterator[None]:
    """Call `on_progress` five times a second while a download in this block runs or stalls."""
    reset_token = _on_progress.set(on_progress)
    try:
        yield
    finally:
        _on_progress.reset(reset_token)


def run_download(repository: str, fetch_files: Callable[[type], Result], manual_directory: Path | str) -> Result:
    """Call `fetch_files` with a progress bar class, in a separate thread, since a stalled read cannot be interrupted.

    `fetch_files` must only download. If it fails, the error tells the user to put the files in `manual_directory`.
    """
    from huggingface_hub.utils import tqdm

    result: Future[Result] = Future()
    cancelled = Event()
    progress = {"received": 0, "total": 0}

    class ProgressBar(tqdm):
        """One bar for a file. The hub reports bytes twice: as they are transferred, and as they are written.

        Xet writes in large batches and transfers less than the file's size, so the larger figure is the progress.
        """

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self._written_bytes = self._transferred_bytes = options.get("initial") or 0
            progress.update(received=self._written_bytes, total=options.get("total") or 0)

        def update(self, n: int = 1) -> None:
            self._written_bytes += n
            self._report_progress()

        def update_transfer(self, n: int = 1) -> None:
            """Count transferred bytes. Without this method, the hub would create a second bar for them."""
            self._transferred_bytes += n
            self._report_progress()

        def set_transfer_postfix_str(self, *_args: Any, **_options: Any) -> None:
            """Ignore the transfer rate. The hub calls this on every bar that has `update_transfer`."""

        def _report_progress(self) -> None:
            if cancelled.is_set():
                raise InterruptedError
            received = max(self._written_bytes, self._transferred_bytes)
            received = min(received, self.total or received)
            super().update(received - progress["received"])
            progress.update(received=received, total=self.total or 0)

    def run_worker() -> None:
        try:
            result.set_result(fetch_files(ProgressBar))
        except Exception as error:  # the hub propagates its HTTP library's errors, and has changed that library twice
            result.set_exception(error)

    Thread(target=run_worker, daemon=True).start()
    try:
        while not wait([result], timeout=0.2).done:
            _on_progress.get()(repository, progress["received"], progress["total"])
    finally:
        cancelled.set()
    if error := result.exception():
        raise DownloadError(
            f"Cannot find or download {repository} ({get_first_line(error.__cause__ or error)}). Check the name and "
            f"the connection, or put the files of https://huggingface.co/{repository} in {manual_directory}."
        ) from error
    return result.result()


def download_file(repository: str, *names: str, manual_directory: Path | str) -> Path:
    """Return the path of the first of `names` that `repository` has. A cached file needs no connection."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch_first_file(tqdm_class: type) -> str:
        for name in names:
            if isinstance(cached_path := try_to_load_from_cache(repository, name), str):
                return cached_path
        for name in names:
            try:
                return hf_hub_download(repository, name, tqdm_class=tqdm_class)
            except RemoteEntryNotFoundError:
                continue
        raise FileNotFoundError(f"it has no {names[0]}")

    return Path(run_download(repository, fetch_first_file, manual_directory))
