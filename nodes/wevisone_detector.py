"""ComfyUI's built-in WeVisOne-VL as a detector: a vision-language model that answers with a list of boxes.

The prompt, the decoding settings and the parser are those of ComfyUI's WeVisOne-VL Detect node for `count_box`.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from comfy import model_management
from comfy.model_state import ModelState
from comfy.text_encoders.token_stream import stream_generated_tokens
from comfy.text_encoders.wevisone import WeVisOneTEModel
from comfy_extras.nodes_wevisone import build_prompt, parse_shapes
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from ..core.errors import InvalidInputError
from ..core.prompts.morphology import pluralize_noun
from ..counters.calibration import IDENTITY_CALIBRATION
from ..counters.detector import Detector

MAX_ANSWER_TOKENS = 4096  # about 800 boxes
# Greedy decoding with the authors' repetition penalty. The seed goes to a local generator.
DECODING_OPTIONS = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.05, "seed": 0}
BOX_SCORE = 1.0  # the model gives no scores, and its authors count every box
TRUNCATED_BOX_SCORE = 0.6  # above the count threshold, but too near it for a verified count
SYNTAX_TO_SPACES = str.maketrans("<>:", "   ")  # the tokenizer would read special tokens and "embedding:"


def is_wevisone(clip: Any) -> bool:
    return isinstance(getattr(clip, "cond_stage_model", None), WeVisOneTEModel)


def _create_prompt(noun: str) -> str:
    query = noun.translate(SYNTAX_TO_SPACES)
    if not query.strip():
        raise InvalidInputError(f'WeVisOne-VL needs a noun to count, got "{noun}".')
    return build_prompt("count_box", pluralize_noun(query), boxes=[], width=0, height=0)


class WeVisOneDetector(Detector):
    name = "WeVisOne-VL"
    calibration = IDENTITY_CALIBRATION
    activation_bytes = 2 * 2**30  # the 4B model's key-value cache takes 0.9 GB of it
    is_scalable = False
    is_authoritative = True
    has_scores = False
    can_run_during_sampling = False  # text generation resets the allocation graph and the buffers of a running sampler

    def __init__(self, clip: Any) -> None:
        # `CLIP.generate` loads its model alone, which could unload the diffusion model in the middle of a search.
        # The caller loads `external_models` together with the other models instead.
        self.clip = copy.copy(clip)
        self.clip.load_model = lambda tokens=None: clip.patcher
        self.network = clip.cond_stage_model
        self.external_models = [clip.patcher]

    @property
    def networks(self) -> list[nn.Module]:
        return []  # ComfyUI loads `network` through `external_models`

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")  # of the input: ComfyUI resizes it there, and moves it to the model's device

    def get_class_indices(self, nouns: Sequence[str]) -> list[list[int]]:
        for noun in nouns:
            _create_prompt(noun)
        return [[index] for index in range(len(nouns))]

    def predict_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float) -> tuple[Tensor, Tensor]:
        """Generate one answer per image and noun. Boxes with a score of 0 pad the batch, so that Q is at least 1."""
        boxes = []
        scores = []
        for image in images:
            noun_boxes, noun_scores = zip(*(self._detect_noun(image, noun) for noun in nouns), strict=True)
            boxes.append(torch.cat(noun_boxes))
            scores.append(torch.block_diag(*(entry[:, None] for entry in noun_scores)))
        return pad_sequence(boxes, batch_first=True), pad_sequence(scores, batch_first=True)

    def _detect_noun(self, image: Tensor, noun: str) -> tuple[Tensor, Tensor]:
        """Return the boxes [N, 4] and scores [N] of `noun` in `image` [3, H, W]."""
        height, width = image.shape[-2:]
        token_ids = self._generate_answer(image, _create_prompt(noun))
        bboxes, _, _ = parse_shapes(self.clip.decode(token_ids).strip(), width, height)
        if not bboxes:
            return torch.tensor([[0.0, 0.0, width, height]]), torch.zeros(1)
        xywh = torch.tensor([[box[key] for key in ("x", "y", "width", "height")] for box in bboxes])
        score = BOX_SCORE if len(token_ids) < MAX_ANSWER_TOKENS else TRUNCATED_BOX_SCORE
        return box_convert(xywh, "xywh", "xyxy"), torch.full((len(xywh),), score)

    @torch.inference_mode()
    def _generate_answer(self, image: Tensor, prompt: str) -> list[int]:
        tokens = self.clip.tokenize(prompt, image=image.detach().float().movedim(0, -1)[None])
        state = ModelState()  # ComfyUI would keep a separate state for each answer until the node ends
        try:
            # ComfyUI's progress bar checks for a cancel only once in about 20 tokens.
            with stream_generated_tokens(lambda _: model_management.throw_exception_if_processing_interrupted()):
                return self.clip.generate(tokens, max_length=MAX_ANSWER_TOKENS, state=state, **DECODING_OPTIONS)
        finally:
            state.release()
            self.clip.cond_stage_model.reset_clip_options()
