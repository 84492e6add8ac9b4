"""The built-in demo models, and the synthetic scenes on which they were trained."""

from pathlib import Path

MODEL_DIRECTORY = Path(__file__).parent / "model"  # in diffusers format; the two models differ only in the UNet
UNET_DIRECTORIES = {"demo": MODEL_DIRECTORY / "unet", "demo-base": MODEL_DIRECTORY / "unet_base"}
DETECTOR_PATH = Path(__file__).parent / "yolo.pt"
MIN_STEPS = {"demo": 1, "demo-base": 8}  # denoising steps for a clean image
TEXT_ENCODER_WIDTHS = {"clip_l": 32, "clip_g": 64}
IMAGE_SIZE = 256  # width and height in pixels
DEMO_NOUNS = ("apple", "orange", "banana", "cat", "dog", "bird", "cup", "car")  # by class id
DEMO_STYLES = ("photo", "painting", "cartoon", "sketch")  # by style index
