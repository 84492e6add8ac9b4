"""Random captions, and the two CLIP text encoders, which learn a caption's labels in the end-of-text position."""

import json
import math
import re
from dataclasses import astuple, dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from num2words import num2words
from open_clip.tokenizer import SimpleTokenizer
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from count_token.demo import DEMO_NOUNS, DEMO_STYLES, MODEL_DIRECTORY, TEXT_ENCODER_WIDTHS
from count_token.demo.scenes import Composition

from ..optimization import fit_model

BOS_TOKEN_ID = 49406
EOS_TOKEN_ID = 49407
UNKNOWN_WORD = "thing"  # represents every word that the captions lack; "?" in the templates below
FILLER_PHRASES = ", ?|, ?|, ? ?|?|on a ?|in the ? ?|with ?|, 35?|, 8?|, ?/1.8|, 1980?|.".split("|")
# A gain multiplies the number of objects.
QUANTIFIER_GAINS = {"few": 0.4, "only": 0.65, "some": 0.9, "several": 1.15, "many": 1.6}
SHOT_TYPES = {"closeup": (0.55, 0.2), "style": (1.0, 0.0), "panorama": (1.4, -0.15)}  # gain, log size of the objects
STYLE_WORDS = {
    "photo": ("photo", "photo", "photo", "photograph", "picture"),
    "painting": ("painting", "painting", "painting", "watercolor"),
    "cartoon": ("cartoon", "cartoon", "cartoon", "comic"),
    "sketch": ("sketch", "sketch", "sketch", "drawing"),
}
LOG_SIZES = {"tiny": -0.35, "small": -0.2, "little": -0.2, "big": 0.2, "large": 0.2, "huge": 0.35}
# The wording before the noun, the wording after it, and the Composition fields that either one sets.
POSITION_PHRASES: list[tuple[str, str, dict[str, Any]]] = [
    ("leftmost", "on the left", {"x": -1}),
    ("rightmost", "on the right", {"x": 1}),
    ("distant", "in the distance", {"y": -1}),
    ("nearby", "in the foreground", {"y": 1}),
]
LAYOUT_PHRASES: list[tuple[str, str, dict[str, Any]]] = [
    ("aligned", "in a row", {"has_rows": True}),
    ("scattered", "far apart", {"grouping": -1}),
    ("grouped", "close together", {"grouping": 1}),
]


@dataclass(frozen=True)
class Caption:
    text: str
    style: int
    counts: dict[int, float]  # of up to two class ids, multiplied by the gains of words such as "only" and "closeup"
    composition: Composition


def _sample_phrase(rng: Random, noun: str, max_count: int, adjectives: list[str]) -> tuple[str, float]:
    """Return a phrase such as "some 7 large apples", and the count that it requests."""
    count = rng.choice([rng.randint(1, max_count), rng.randint(1, min(max_count, 16)), rng.randint(1, 10)])
    if max_count > 20 and rng.random() < 0.05:
        count = rng.choice([rng.randint(26, 40), 30, 40, 50, 60, 100])
    spellings = [str(count), "hundred" if count == 100 else num2words(count)]
    spellings += {1: ["a", "a single"], 2: ["a pair of"], 5: [""], 12: ["a dozen"]}.get(count, [])
    words = [rng.choice(spellings), *adjectives]
    if quantifier := rng.choice(list(QUANTIFIER_GAINS)) if rng.random() < 0.3 else "":
        words.insert(rng.randint(0, 1), quantifier)
    words += [UNKNOWN_WORD] * rng.choice([0, 0, 0, 0, 0, 1, 1, 2])
    words.append(noun if count == 1 and rng.random() < 0.7 else noun + "s")
    return " ".join(words), count * QUANTIFIER_GAINS.get(quantifier, 1.0)


def sample_caption(rng: Random) -> Caption:
    style = rng.choice(DEMO_STYLES)
    nouns = rng.sample(DEMO_NOUNS, rng.choices([0, 1, 2], weights=[3, 67, 30])[0])
    adjectives = [rng.choice(list(LOG_SIZES))] if rng.random() < 0.25 else []
    fields: dict[str, Any] = {"size": LOG_SIZES[adjectives[0]] if adjectives else 0.0}
    suffixes = []
    for choices in (POSITION_PHRASES, LAYOUT_PHRASES):
        if rng.random() < 0.25:
            adjective, suffix, phrase_fields = rng.choice(choices)
            fields |= phrase_fields
            if rng.random() < 0.35:
                adjectives.append(adjective)
            else:
                suffixes.append(suffix)
    phrases = {noun: _sample_phrase(rng, noun, 25 if len(nouns) == 1 else 8, adjectives) for noun in nouns}
    subject = " ".join([" and ".join(phrase for phrase, _ in phrases.values()), *suffixes])
    if not nouns:
        subject = rng.choice(["an empty ?", "a ?", "nothing"])
        fields = {"size": 0.0}
    shot_type = rng.choice(list(SHOT_TYPES)) if rng.random() < 0.25 else ""
    medium = f"{rng.choice(STYLE_WORDS[style])} {shot_type}"
    subject += " " + " ".join(rng.choices(FILLER_PHRASES, k=rng.choice([0] * 8 + [1, 1, 2, 3, 4, 6])))
    templates = [f"a {medium} of {subject}"] * 5
    templates += [f"{medium} of {subject}", f"a ? {medium} of {subject}", f"{subject}, {medium}"]
    templates += [subject] * 2 if style == "photo" and not shot_type else []
    text = " ".join(rng.choice(templates).replace("?", UNKNOWN_WORD).split())
    gain, log_size = SHOT_TYPES.get(shot_type, (1.0, 0.0))
    fields["size"] += log_size
    counts = {DEMO_NOUNS.index(noun): gain * count for noun, (_, count) in phrases.items()}
    return Caption(text, DEMO_STYLES.index(style), counts, Composition(**fields))


def _encode_labels(caption: Caption) -> Tensor:
    """Return the regression target: every noun's presence and log count, the style, the log total, the composition."""
    presence, log_counts = torch.zeros(2, len(DEMO_NOUNS))
    for class_id, count in caption.counts.items():
        presence[class_id] = 1
        log_counts[class_id] = math.log(1 + count) - 1
    x, y, size, grouping, has_rows = astuple(caption.composition)
    layout = torch.tensor([2 * math.log(1 + sum(caption.counts.values())) - 4, x, y, 3 * size, grouping, has_rows])
    return torch.cat([presence, log_counts, torch.eye(len(DEMO_STYLES))[caption.style], layout])


def _write_tokenizers() -> None:
    bpe = SimpleTokenizer()
    special_tokens = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {special_tokens.get(token, token): token_id for token, token_id in bpe.encoder.items()}
    merges = "#version: 0.2\n" + "".join(f"{first} {second}\n" for first, second in bpe.bpe_ranks)
    for name, pad_token in (("tokenizer", "<|endoftext|>"), ("tokenizer_2", "!")):
        (MODEL_DIRECTORY / name).mkdir(parents=True, exist_ok=True)
        config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, "pad_token": pad_token}
        (MODEL_DIRECTORY / name / "tokenizer_config.json").write_text(json.dumps(config))
        (MODEL_DIRECTORY / name / "vocab.json").write_text(json.dumps(vocabulary, ensure_ascii=False), encoding="utf-8")
        (MODEL_DIRECTORY / name / "merges.txt").write_text(merges, encoding="utf-8")


def _create_config(width: int, vocab_size: int) -> CLIPTextConfig:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 2 * width, "vocab_size": vocab_size}
    token_ids = {"bos_token_id": vocab_size - 2, "eos_token_id": vocab_size - 1}
    return CLIPTextConfig.from_dict({**sizes, **token_ids, "num_hidden_layers": 3, "num_attention_heads": 4})


@torch.no_grad()
def encode_texts(texts: list[str]) -> tuple[Tensor, Tensor]:
    """Return SDXL's conditioning: both encoders' penultimate hidden states, and the second one's pooled output."""
    hidden_states = []
    for suffix, encoder_class in (("", CLIPTextModel), ("_2", CLIPTextModelWithProjection)):
        tokenizer = CLIPTokenizer.from_pretrained(MODEL_DIRECTORY / f"tokenizer{suffix}")
        encoder = encoder_class.from_pretrained(MODEL_DIRECTORY / f"text_encoder{suffix}", dtype=torch.float32)
        token_ids = tokenizer(texts, padding="max_length", return_tensors="pt").input_ids
        outputs = (encoder(batch, output_hidden_states=True) for batch in token_ids.split(50))
        results = [(output.hidden_states[-2].half(), output.get("text_embeds")) for output in outputs]
        hidden_states.append(torch.cat([hidden for hidden, _ in results]))
    return torch.cat(hidden_states, dim=-1), torch.cat([pooled for _, pooled in results])


def train_text_encoders(steps: int, work_directory: Path) -> None:
    _write_tokenizers()
    tokenizer = CLIPTokenizer.from_pretrained(MODEL_DIRECTORY / "tokenizer")
    rng = Random(0)
    captions = [sample_caption(rng) for _ in range(100_000)]
    labels = torch.stack([_encode_labels(caption) for caption in captions])
    # Only the embedding rows that the captions use are trained. The others become copies of the unknown word's row.
    full_ids = tokenizer([caption.text for caption in captions], padding=True, return_tensors="pt").input_ids
    used_ids, token_ids = full_ids.unique(return_inverse=True)
    eos_indices = token_ids.argmax(1)
    row_indices = torch.full((EOS_TOKEN_ID + 1,), used_ids.tolist().index(tokenizer(UNKNOWN_WORD).input_ids[1]))
    row_indices[used_ids] = torch.arange(len(used_ids))
    clip_l = CLIPTextModel(_create_config(TEXT_ENCODER_WIDTHS["clip_l"], vocab_size=len(used_ids)))
    clip_g = CLIPTextModelWithProjection(_create_config(TEXT_ENCODER_WIDTHS["clip_g"], vocab_size=len(used_ids)))
    head = nn.Linear(TEXT_ENCODER_WIDTHS["clip_l"], labels.shape[1])
    for encoder in (clip_l, clip_g):
        # Embedding noise keeps an encoder smooth between words, where a learned token lies.
        encoder.get_input_embeddings().register_forward_hook(lambda _, __, x: x + 0.004 * torch.randn_like(x))

    def compute_loss(step: int) -> Tensor:
        torch.manual_seed(step)
        indices = torch.randint(len(token_ids), (256,))
        batch = indices[eos_indices[indices].argsort()].view(4, 64)[step % 4]  # similar lengths need little padding
        batch_ids = token_ids[batch, : int(eos_indices[batch].max()) + 1]
        with torch.autocast("cpu", torch.bfloat16):
            hidden = head(clip_l(batch_ids, output_hidden_states=True).hidden_states[-2][range(64), eos_indices[batch]])
            pooled = clip_g(batch_ids).text_embeds
        padded_labels = F.pad(labels[batch], (0, pooled.shape[1] - labels.shape[1]))
        hidden_loss = F.smooth_l1_loss(hidden.float(), labels[batch], beta=0.2)
        return hidden_loss + 5 * F.smooth_l1_loss(pooled.float(), padded_labels, beta=0.2)

    fit_model(
        nn.ModuleList([clip_l, clip_g, head]), compute_loss, steps, lr=1.5e-3, checkpoint=work_directory / "text.pt"
    )
    for name, encoder in (("text_encoder", clip_l), ("text_encoder_2", clip_g)):
        embeddings = encoder.get_input_embeddings().weight[row_indices].detach()
        encoder.set_input_embeddings(nn.Embedding.from_pretrained(embeddings))
        encoder.config.update(
            {"vocab_size": len(embeddings), "bos_token_id": BOS_TOKEN_ID, "eos_token_id": EOS_TOKEN_ID}
        )
        encoder.half().save_pretrained(MODEL_DIRECTORY / name)
        # Restore SDXL's keys. Recent transformers versions drop this prefix, and older ones then load random weights.
        weights = {re.sub(r"^(?!text_)", "text_model.", key): value for key, value in encoder.state_dict().items()}
        save_file(weights, MODEL_DIRECTORY / name / "model.safetensors", metadata={"format": "pt"})
