"""Lists and finds files in ComfyUI's model and output directories.

`folder_paths.get_filename_list` does not serve here. It merges files of one name in different directories, and its
cache misses a file that is saved within the resolution of the directory's timestamp.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

import folder_paths

from ..core import lama
from ..core.errors import InvalidInputError

MODEL_DIRECTORY_KEY = "count_token"
# The `folder_paths` keys and name prefixes that Impact Pack uses.
YOLO_NAME_PREFIXES = {"ultralytics": "", "ultralytics_bbox": "bbox/", "ultralytics_segm": "segm/"}
OTHER_PACK_KEYS = ("ultralytics", lama.DIRECTORY_NAME)  # searched even if the pack that registers them is absent


def get_token_directory() -> Path:
    return Path(folder_paths.get_output_directory()) / "embeddings"


def get_default_model_directory() -> Path:
    return Path(folder_paths.models_dir) / MODEL_DIRECTORY_KEY


def register_directories() -> None:
    """Call this before any node runs, because a checkpoint loader copies the list of embedding directories."""
    folder_paths.add_model_folder_path("embeddings", str(get_token_directory()))
    folder_paths.add_model_folder_path(MODEL_DIRECTORY_KEY, str(get_default_model_directory()))


def get_directories(key: str) -> list[Path]:
    """Return the directories of the `folder_paths` key, with its default if it is one of OTHER_PACK_KEYS."""
    defaults = [Path(folder_paths.models_dir) / key] if key in OTHER_PACK_KEYS else []
    registered = folder_paths.get_folder_paths(key) if key in folder_paths.folder_names_and_paths else []
    return list(dict.fromkeys([*defaults, *map(Path, registered)]))


def walk_files(key: str) -> Iterator[tuple[str, Path]]:
    """Yield the relative POSIX name and the path of every file below the directories of `key`."""
    for directory in get_directories(key):
        names, _ = folder_paths.recursive_search(str(directory), excluded_dir_names=[".git"])
        for name in sorted(names):
            yield Path(name).as_posix(), directory / name


def list_files(key: str, suffixes: Collection[str]) -> dict[str, Path]:
    """Return the paths by relative name. Of two files with one name, the earlier directory's is listed."""
    paths: dict[str, Path] = {}
    for name, path in walk_files(key):
        if path.suffix.lower() in suffixes:
            paths.setdefault(name, path)
    return paths


def list_yolo_files() -> dict[str, Path]:
    return {
        prefix + name: path
        for key, prefix in YOLO_NAME_PREFIXES.items()
        for name, path in list_files(key, [".pt"]).items()
    }


def list_clip_count_files() -> dict[str, Path]:
    """Return the top-level checkpoints only, because the subdirectories hold copies of hub models."""
    paths = list_files(MODEL_DIRECTORY_KEY, [".ckpt", ".bin", ".pt", ".safetensors"])
    return {name: path for name, path in paths.items() if "/" not in name}


def list_token_files() -> dict[str, Path]:
    """Return the embeddings by name. A name that an earlier directory has too gets a suffix, such as "(in output)"."""
    paths: dict[str, Path] = {}
    for name, path in walk_files("embeddings"):
        if path.suffix.lower() == ".safetensors" and paths.setdefault(name, path) != path:
            parent_directory = path.parents[name.count("/") + 1]
            paths[f"{name} (in {parent_directory.name})"] = path
    return paths


def _find_listed_file(name: str, listed_paths: dict[str, Path], keys: Collection[str]) -> Path:
    """Return the path of `name`, which must be listed: a widget's value can come from a link or another machine."""
    path = listed_paths.get(name.replace("\\", "/"))
    if path is None:
        directories = dict.fromkeys(str(directory) for key in keys for directory in get_directories(key))
        raise InvalidInputError(f'There is no "{name}". Put it in {" or ".join(directories)}.')
    return path


def find_yolo_file(name: str) -> Path:
    return _find_listed_file(name, list_yolo_files(), keys=YOLO_NAME_PREFIXES)


def find_clip_count_file(name: str) -> Path:
    return _find_listed_file(name, list_clip_count_files(), keys=[MODEL_DIRECTORY_KEY])


def find_token_file(name: str) -> Path:
    return _find_listed_file(name, list_token_files(), keys=["embeddings"])
