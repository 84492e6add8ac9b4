"""Train the demo models and their YOLO: `python -m scripts.train_demo WORK_DIRECTORY [STAGE...]`.

A stage resumes from its checkpoint in WORK_DIRECTORY. `base` needs `text`, `distil` needs `base`, `yolo` needs `vae`.
"""

import argparse
from pathlib import Path

import torch

from .text_encoders import train_text_encoders
from .unet import distill_unet, train_base_unet
from .vision import train_detector, train_vae

TRAINING_STAGES = {  # the function and its step count
    "text": (train_text_encoders, 6_000),
    "vae": (train_vae, 50_000),
    "yolo": (train_detector, 12_000),
    "base": (train_base_unet, 22_000),
    "distil": (distill_unet, 3_000),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(TRAINING_STAGES)}; all by default")
    arguments = parser.parse_args()
    if unknown_stages := [name for name in arguments.stages if name not in TRAINING_STAGES]:
        parser.error(f"stages must be among {list(TRAINING_STAGES)}, not {unknown_stages}")
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.stages or TRAINING_STAGES:
        train_stage, steps = TRAINING_STAGES[name]
        torch.manual_seed(0)
        train_stage(steps, arguments.work_directory)
