"""Locates ComfyUI. Run as a script, it prints that installation's pip requirements, or nothing if there is none."""

import os
from pathlib import Path


def find_comfyui_directory():
    """Return COMFYUI_PATH, else the installation that contains this checkout, else ~/comfy/ComfyUI, else None."""
    if "COMFYUI_PATH" in os.environ:
        directory = Path(os.environ["COMFYUI_PATH"]).expanduser().resolve()
        assert (directory / "main.py").exists(), f"COMFYUI_PATH must contain ComfyUI's main.py, got {directory}"
        return directory
    repository_root = Path(__file__).absolute().parents[2]
    candidates = repository_root.parent.parent, Path.home() / "comfy" / "ComfyUI"
    return next((directory for directory in candidates if (directory / "comfy" / "sd.py").exists()), None)


if __name__ == "__main__" and (comfyui_directory := find_comfyui_directory()):
    # The templates' media are a large download that no test opens. Their JSON is in the `dev` extra.
    requirements = (comfyui_directory / "requirements.txt").read_text().splitlines()
    print("\n".join(line for line in requirements if "workflow-templates" not in line))
