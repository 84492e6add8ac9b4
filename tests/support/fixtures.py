"""Demo scenes with known counts, random tokens, and gradient checks."""

from dataclasses import replace
from pathlib import Path
from random import Random

import torch

from count_token.core.prompts.parser import parse_prompt
from count_token.core.tokens.token import Token, create_number_slots
from count_token.demo import DEMO_NOUNS, DEMO_STYLES
from count_token.demo.scenes import Composition, render_scene, sample_background, sample_layout

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests" / "data"


def draw_scene(style="photo", partial_strength=None, **counts):
    """Return [1, 3, 256, 256] with `counts`, such as apple=3. `partial_strength` adds a translucent first noun."""
    class_ids = [DEMO_NOUNS.index(noun) for noun, count in counts.items() for _ in range(count)]
    if partial_strength:
        class_ids.insert(0, DEMO_NOUNS.index(next(iter(counts))))
    rng = Random(1)
    scene = sample_layout(rng, sample_background(rng, DEMO_STYLES.index(style)), class_ids, Composition(grouping=-1))
    if partial_strength:
        scene.strengths[0] = partial_strength
    return render_scene(scene)[None]


def create_token(text="a photo of 7 apples", widths=None, seed=0, **fields):
    prompt = parse_prompt(text)
    widths = widths or {"clip_l": 32, "clip_g": 64}
    slots = fields.pop("slots", create_number_slots(prompt))
    generator = torch.Generator().manual_seed(seed)
    vectors = tuple(0.02 * torch.randn(1, sum(widths.values()), generator=generator) for _ in slots)
    return Token(prompt, slots, vectors, widths, "exact", seed, **fields)


def compute_slopes(function, x, step):
    """Return the derivative along the gradient by autograd, the same by a central difference, and the gradient."""
    variable = x.clone().requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(function(variable), variable)
    analytic = float(gradient.norm())
    direction = gradient / gradient.norm()
    with torch.no_grad():  # a small step has rounding error, and a large one truncation error
        estimates = [
            float(function(x + h * direction) - function(x - h * direction)) / (2 * h)
            for h in (step, 4 * step, 16 * step)
        ]
    return analytic, min(estimates, key=lambda estimate: abs(estimate - analytic)), gradient


def render_candidate(backend, candidate):
    """Return the image, with its autograd graph if gradients are enabled."""
    if torch.is_grad_enabled():
        return backend.render_with_gradient(candidate)[1]
    return backend.decode_sample(backend.sample_candidate(candidate))


def compute_brightness(backend, candidate, vector=None, noise=None):
    """Return a smooth function of the image, which depends on every stage of `backend`."""
    if vector is not None:
        candidate = candidate.with_vector(0, vector)
    if noise is not None:
        candidate = replace(candidate, noise=noise)
    return render_candidate(backend, candidate).double().square().mean()
