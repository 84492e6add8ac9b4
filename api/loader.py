"""The model loader outside ComfyUI."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..core.model_loader import ModelLoader

if TYPE_CHECKING:
    from ..core.backends.diffusers_backend import DiffusersBackend


class StandaloneModelLoader(ModelLoader):
    """Shows download bars, and hides the libraries' bars for reading local files. It restores their settings."""

    @contextmanager
    def track_downloads(self) -> Iterator[None]:
        from transformers.utils import logging

        previous_hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
        try:
            yield
        finally:
            logging.set_tqdm_hook(previous_hook)

    def load_backend(self, *args: Any, **kwargs: Any) -> "DiffusersBackend":
        from diffusers.utils import logging

        was_enabled = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            return super().load_backend(*args, **kwargs)
        finally:
            if was_enabled:
                logging.enable_progress_bar()
