"""OpenCV, imported on first use.

All OpenCV distributions install the same `cv2` directory, so another package can replace the headless build with one
that needs libGL. The nodes then still load, and those that need OpenCV name the remedy.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..errors import InvalidInputError, get_first_line

__all__ = ["cv2", "import_opencv"]


def import_opencv() -> ModuleType:
    try:
        return import_module("cv2")
    except ImportError as error:
        raise InvalidInputError(
            f"Cannot import OpenCV ({get_first_line(error)}). Run `python -m pip install --force-reinstall --no-deps "
            "opencv-python-headless` with the Python that runs Count Token, and restart."
        ) from error


class _LazyOpenCV:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # introspection must not import it
            raise AttributeError(name)
        return getattr(import_opencv(), name)


if TYPE_CHECKING:
    import cv2
else:
    cv2 = _LazyOpenCV()
