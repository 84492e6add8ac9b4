"""A synthetic token backend and counter, whose count is a less regular function of the prompt than any trained model's.

Word embeddings are random, so the numbers lie on no line. An image has a row of cells per noun, and whether a cell has
an object depends on all of the noise and all of the token. Both the backend and the counter can have a `fault`.
"""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

import torch
from num2words import num2words

from count_token.core.errors import GradientUnavailableError
from count_token.core.model_loader import ModelLoader
from count_token.core.pipelines.configs import TokenSearchConfig
from count_token.core.pipelines.token_search import run_token_search
from count_token.core.pipelines.token_training import run_token_training
from count_token.core.prompts.parser import parse_prompt
from count_token.core.sampler_config import SamplerConfig
from count_token.counters.types import CountResult, Detections, ObjectCounter, UnverifiedReason

CELL_COUNT = 64
EMBEDDING_WIDTH = 32
RESPONSES = {  # the expected count for the prompt's number n
    "linear": lambda n: 1.7 * n,
    "undercount": lambda n: 0.6 * n,
    "jumps": lambda n: n + 4 * (n / 5).floor(),
    "plateaus": lambda n: 6 * (n / 4).floor() + 0 * n,
    "saturates": lambda n: 30 * torch.tanh(n / 8),
    "oscillates": lambda n: 1.5 * n + 3 * torch.sin(2 * n),
    "constant": lambda n: 20 + 0 * n,
    "empty": lambda n: 0 * n - 99,
}
NUMBERS_BY_WORD = {str(n): n for n in range(10)} | {num2words(n): n for n in [*range(1, 19), *range(20, 91, 10)]}
NUMBERS_BY_WORD |= {"hundred": 100, "some": 5, "style": 5}


def sample_normal(key, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(key)))


@cache
def get_word_vector(word):
    vector = sample_normal(word.encode(), EMBEDDING_WIDTH)
    return vector / vector.norm()


WORD_VECTORS = torch.stack([get_word_vector(word) for word in NUMBERS_BY_WORD])
WORD_VALUES = torch.tensor([*NUMBERS_BY_WORD.values()]).float()
NOISE_PROJECTION = sample_normal(b"noise", 2, CELL_COUNT, 256) / 16
TOKEN_PROJECTION = sample_normal(b"token", 2, CELL_COUNT, EMBEDDING_WIDTH) / 8


def decode_number(rows):
    """Each row has the value of its nearest words. Row 0 gives the number, unless all rows are digits."""
    values = (12 * rows @ WORD_VECTORS.T).softmax(1) @ WORD_VALUES
    is_digits = (rows @ WORD_VECTORS[:10].T).amax(1).min() > 0.99
    return values @ 10.0 ** torch.arange(len(rows)).flip(0) if is_digits else values[0]


def get_true_counts(image):
    return tuple((image[0, 0] > 0.5).sum(1).tolist())


@dataclass
class FakeBackend:
    response: str = "linear"
    embedding_scale: float = 1.0
    fault: str = ""
    has_preview_decoder: bool = False
    use_checkpointing: bool = False
    pass_count: int = 0

    is_demo = False
    encoder_widths = {"clip_l": EMBEDDING_WIDTH}  # noqa: RUF012
    sampler_config = SamplerConfig(width=64, height=64, steps=1, sampler="euler_ancestral", sigmas=(1.0, 0.0))

    def load_models(self, counter=None, text_matcher=None):
        return nullcontext()

    def embed_text(self, text):
        tokens = [token for word in text.split() for token in (word if word.isdigit() else [word])]
        return self.embedding_scale * torch.stack([get_word_vector(token) for token in tokens])

    def _compute_latent(self, candidate):
        slots = zip(candidate.slots, candidate.vectors, strict=True)
        vectors = [vector / self.embedding_scale for slot, vector in slots if slot.position != "style"]
        counts = torch.stack([RESPONSES[self.response](decode_number(vector)) for vector in vectors])[:, None]
        z_scores = NOISE_PROJECTION @ candidate.noise.flatten() + TOKEN_PROJECTION @ torch.cat(vectors).sum(0)
        ranks = CELL_COUNT * torch.special.ndtr(z_scores[: len(vectors)])
        latent = (6 * (counts - ranks)).clamp(-14, 14).sigmoid()[None] * 0.9998 + 1e-4
        return latent * torch.nan if self.fault == "NaN image" and self.pass_count % 4 == 3 else latent

    @torch.no_grad()
    def sample_candidate(self, candidate):
        self.pass_count += 1
        return self._compute_latent(candidate)

    def render_with_gradient(self, candidate, *, use_preview_decoder=False):
        if self.fault == "no backward":
            raise GradientUnavailableError("simulated")
        if self.fault == "shape error":
            raise RuntimeError("shape mismatch")
        probe = torch.ones(1, requires_grad=True)
        is_offloaded = probe.square().grad_fn._saved_self is not probe  # a saved-tensors hook has copied it
        fits_memory = {"low memory": self.use_checkpointing, "very low memory": is_offloaded, "no memory": False}
        if not fits_memory.get(self.fault, True):
            raise torch.OutOfMemoryError
        self.pass_count += 3
        latent = self._compute_latent(candidate)
        return latent, self.decode_sample(latent, use_preview_decoder=use_preview_decoder)

    def decode_sample(self, latent, *, use_preview_decoder=False):
        image = latent[:, None].expand(-1, 3, -1, -1)
        if use_preview_decoder and self.fault == "lossy preview":
            return image.masked_fill(torch.arange(CELL_COUNT) % 3 == 0, 0)
        return image


class SparseDetections(Detections):
    is_crowded = False

    @property
    def high_confidence_count(self):
        return self.count_above(0.7)

    @property
    def candidate_count(self):
        return self.count_above(0.3)


class CrowdedDetections(SparseDetections):
    is_crowded = True


@dataclass
class FakeCounter(ObjectCounter):
    fault: str = ""
    detection_call_count: int = 0

    def get_fingerprint(self):
        return self.fault

    def _get_cell_scores(self, image):
        """Return [nouns, cells], with the errors that verification shares with detection."""
        scores = image[0, 0]
        if self.fault == "false negatives":
            return scores.masked_fill(torch.arange(CELL_COUNT) % 8 == 0, 0)
        return scores.where(torch.arange(CELL_COUNT) > 0, 0.99) if self.fault == "false positives" else scores

    def _create_detections(self, scores):
        self.detection_call_count += 1
        if self.fault == "noisy scores":
            scores = (scores.logit() + 4 * sample_normal(scores.detach().numpy().tobytes(), CELL_COUNT)).sigmoid()
        if self.fault == "NaN scores" and self.detection_call_count % 3 == 2:
            scores = scores * torch.nan
        boxes = torch.zeros(CELL_COUNT, 4)
        sorted_scores = scores.sort(descending=True).values
        if self.fault == "undercounts crowds" and scores.sum() > 30:
            return CrowdedDetections(boxes, sorted_scores.masked_fill(torch.arange(CELL_COUNT) >= 6, 0))
        return SparseDetections(boxes, sorted_scores)

    def detect_objects(self, image, nouns):
        return [self._create_detections(scores) for scores in self._get_cell_scores(image)]

    def verify_counts(self, image, nouns, detections):
        results = []
        for scores in self._get_cell_scores(image):
            reason = UnverifiedReason.CROWDED if ((scores > 0.3) & (scores <= 0.7)).any() else None
            results.append(CountResult(int((scores > 0.5).sum()), Detections.create_empty(), reason))
        return results


class FakeLoader(ModelLoader):
    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def load_counter(self, config, nouns, **options):
        return self.counter


def run_fake_search(backend, text="9 cats", tokens=(), **config_fields):
    """Search with a FakeCounter that has the fault of `backend`."""
    loader = FakeLoader(FakeCounter(backend.fault))
    config = TokenSearchConfig(**config_fields)
    return run_token_search(backend, parse_prompt(text), loader=loader, config=config, tokens=tokens)


def run_fake_training(backend, config, **options):
    """Train with a FakeCounter that has the fault of `backend`."""
    return run_token_training(backend, config, loader=FakeLoader(FakeCounter(backend.fault)), **options)
