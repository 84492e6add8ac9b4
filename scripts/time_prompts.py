"""Times the prompt parser against one render of the demo model, in CPU time: `python scripts/time_prompts.py`."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from statistics import median

from count_token import SamplerConfig
from count_token.api.models import get_loader
from count_token.core.errors import InvalidInputError
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.rewrite import rewrite_counts

LENGTHS = (5000, 49000)
REPEAT_COUNT = 15
OPENING = "Seven red apples on an oak table, four in front and three behind. All seven are glossy. "
SENTENCES = (
    "Soft morning light falls from a window on the left, and a linen cloth lies folded beside a pewter jug. "
    "The wall behind the table is painted in a muted shade of green, with fine cracks running through its plaster. "
    "Shot on an 85mm lens at f/2.8, with a shallow depth of field and no text anywhere in the frame. "
)
call_counter = count()


def create_texts(length: int) -> dict[str, str]:
    fields = {f"detail_{index}": SENTENCES for index in range(length // (len(SENTENCES) + 18))}
    return {
        "prose": (OPENING + SENTENCES * length)[:length],
        "JSON": json.dumps({"scene": OPENING, **fields}),
        "numbers only": ("7 apples, " * length)[:length],
    }


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the median CPU time of `function`, after one call that loads its models and its lexicon."""
    durations = []
    for _ in range(REPEAT_COUNT + 1):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return 1000 * median(durations[1:])


def read_text(text: str, *, rewrites: bool) -> None:
    with suppress(InvalidInputError):
        prompt = parse_prompt(text + " " * next(call_counter))  # a new text, so that no cached parse applies
        if rewrites:
            rewrite_counts(prompt, [8])


def main() -> None:
    backend = get_loader().load_backend("demo", SamplerConfig(), seed=0, is_count_sampler=True)

    def render_image() -> None:
        latent = backend.sample_latents("7 apples", 0, on_step=lambda step, estimate: True, counter=None)
        assert latent is not None
        backend.decode_latent(latent)

    render_ms = measure_milliseconds(render_image)
    print(f"One render of the demo, without counting: {render_ms:.1f} ms")
    for length in LENGTHS:
        for name, text in create_texts(length).items():
            parse_ms, total_ms = (
                measure_milliseconds(partial(read_text, text, rewrites=flag)) for flag in (False, True)
            )
            print(
                f"{name}, {len(text)} characters: {parse_ms:.1f} ms ({parse_ms / render_ms:.3f} renders), "
                f"{total_ms:.1f} ms with a rewrite"
            )


if __name__ == "__main__":
    main()
