"""A GUIDER's conditioning for another text, for a crop, or for one image of a batch.

A guider keeps a list of entries under each name, such as "positive". An entry is a dict, whose "cross_attn" holds the
encoded text. No function here modifies its arguments.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
from comfy.sampler_helpers import convert_cond
from torch import Tensor

from ..base import CONNECTED_PROMPT

Entries = list[dict[str, Any]]
# These apply to positions in the full image, and are removed for a crop.
POSITIONAL_KEYS = frozenset("control gligen area mask mask_strength set_area_to_bounds control_apply_to_uncond".split())
# Allow-lists of what is known to mean the same in a crop or a collage.
POSITION_FREE_KEYS = frozenset(
    "cross_attn pooled_output attention_mask model_conds uuid guidance strength start_percent end_percent "
    "clip_start_percent clip_end_percent width height crop_w crop_h target_width target_height".split()
)
POSITION_FREE_OPTIONS = frozenset(
    "transformer_options patches model_sampling manual_cast_dtype disable_cfg1_optimization "
    "optimized_attention_override chunked_attention_override".split()
)


def _get_tensors(entry: dict[str, Any]) -> dict[str, Tensor]:
    return {key: value for key, value in entry.items() if isinstance(value, Tensor)}


class PromptConditioning:
    """The prompt's conditioning, and that of other texts. Without `clip`, any other text gives zeros."""

    def __init__(self, clip: Any = None, text: str = CONNECTED_PROMPT, conditioning: Any = ()) -> None:
        """`conditioning` is the CONDITIONING that `clip` gives for `text`."""
        self.clip = clip
        self.text = text
        self.conditioning = conditioning
        self._entries = convert_cond(conditioning)
        self._entries_by_text = {text: self._entries}

    @property
    def encoder_keys(self) -> set[str]:
        """The keys that the text encoder itself writes, which differ by model family."""
        return {key for entry in self._entries for key in entry}

    def is_in_any_entry(self, entries: Entries) -> bool:
        return any(self._find_entry(entry) is not None for entry in entries)

    def is_in_all_entries(self, entries: Entries) -> bool:
        return all(self._find_entry(entry) is not None for entry in entries)

    def create_guider(self, guider: Any, text: str) -> Any:
        """Return a copy of `guider` for `text`."""
        return copy_guider(guider, {"positive": self.replace_text(guider.original_conds["positive"], text)})

    def create_crop_guider(self, guider: Any, text: str) -> Any:
        """Return a copy of `guider` for `text` that applies to a crop."""
        return self.create_guider(remove_positional_inputs(guider), text)

    def encode_texts(self, texts: Iterable[str]) -> None:
        """Encode `texts` now, so that the text encoder is not loaded again between the renders that use them."""
        for text in texts if self.clip else ():
            self._encode_text(text)

    def replace_text(self, entries: Entries, text: str) -> Entries:
        """Return `entries` for `text`, with what other nodes added, such as a ControlNet or Flux's guidance."""
        if text == self.text:
            return entries
        first_entry = entries[0]
        if self.clip is None:  # as ConditioningZeroOut
            tensors = _get_tensors(first_entry)
            return [first_entry | {key: 0 * tensors[key] for key in ("cross_attn", "pooled_output") if key in tensors}]
        if not self.is_in_any_entry(entries):
            guidance = {key: value for key, value in first_entry.items() if key == "guidance"}
            return [entry | guidance for entry in self._encode_text(text)]
        return [self._replace_entry_text(entry, text) for entry in entries]

    def _replace_entry_text(self, entry: dict[str, Any], text: str) -> dict[str, Any]:
        if (index := self._find_entry(entry)) is None:
            return entry
        prompt_tensors = _get_tensors(self._entries[index])
        other_values = {key: value for key, value in entry.items() if key not in prompt_tensors}
        return other_values | _get_tensors(self._encode_text(text)[index])

    def _encode_text(self, text: str) -> Entries:
        if text not in self._entries_by_text:
            self._entries_by_text[text] = convert_cond(self.clip.encode_from_tokens_scheduled(self.clip.tokenize(text)))
        return self._entries_by_text[text]

    def _find_entry(self, entry: dict[str, Any]) -> int | None:
        """Return the index of the prompt's entry from which `entry` was derived."""
        context = entry.get("cross_attn", torch.zeros(0))
        return next((i for i, other in enumerate(self._entries) if torch.equal(other["cross_attn"], context)), None)


class GraphConditioning(PromptConditioning):
    """The conditioning that the user's nodes give for other texts. A text that was not added gives zeros."""

    def __init__(self, text: str, *, has_only_prompt: bool) -> None:
        """`has_only_prompt` says that those nodes add no image, style or second text to the positive conditioning."""
        super().__init__(text=text)
        self._has_only_prompt = has_only_prompt
        self._conditioning_by_text: dict[str, dict[str, Entries]] = {}

    def add_text(self, text: str, conditioning: dict[str, Entries]) -> None:
        """Store the entries, by the guider's names, that the nodes gave for `text`."""
        self._conditioning_by_text[text] = conditioning

    def is_in_any_entry(self, entries: Entries) -> bool:
        return True

    def is_in_all_entries(self, entries: Entries) -> bool:
        return self._has_only_prompt

    def create_guider(self, guider: Any, text: str) -> Any:
        if text in self._conditioning_by_text:
            return copy_guider(guider, self._conditioning_by_text[text])
        return super().create_guider(guider, text)

    def create_crop_guider(self, guider: Any, text: str) -> Any:
        return remove_positional_inputs(self.create_guider(guider, text))


def _get_conditioning_keys(guider: Any) -> set[str]:
    return {key for entries in guider.original_conds.values() for entry in entries for key in entry}


def _get_patches(guider: Any) -> dict[str, list[Any]]:
    return guider.model_options.get("transformer_options", {}).get("patches", {})


def _is_control_patch(patch: Any) -> bool:
    """Qwen-Image's and Z-Image's ControlNets patch the model, and not the conditioning."""
    return bool(re.search("Control|Cnet", type(patch).__name__))


def has_positional_inputs(guider: Any) -> bool:
    """Return whether an input besides the text decides where objects go."""
    has_control_patch = any(_is_control_patch(patch) for patches in _get_patches(guider).values() for patch in patches)
    return has_control_patch or bool(_get_conditioning_keys(guider) & POSITIONAL_KEYS)


def has_unknown_inputs(guider: Any, prompt: PromptConditioning) -> bool:
    """Return whether `guider` has a conditioning key or a model patch that no allow-list names."""
    patcher = guider.model_patcher
    options = guider.model_options | guider.model_options["transformer_options"] | patcher.object_patches
    return bool(
        _get_conditioning_keys(guider) - POSITION_FREE_KEYS - prompt.encoder_keys - POSITIONAL_KEYS
        or any(name not in POSITION_FREE_OPTIONS and not name.startswith("count_token") for name in options)
        or any(not _is_control_patch(patch) for patches in _get_patches(guider).values() for patch in patches)
        or any(wrappers for by_key in patcher.wrappers.values() for wrappers in by_key.values())
        or patcher.injections
    )


def copy_guider(guider: Any, conditioning: dict[str, Entries], patches: dict[str, list[Any]] | None = None) -> Any:
    """Return a copy of `guider` in which `conditioning` replaces the entries of the same names."""
    clone = copy.copy(guider)
    clone.original_conds = guider.original_conds | conditioning
    if patches:
        transformer_options = guider.model_options["transformer_options"] | {"patches": patches}
        clone.model_options = guider.model_options | {"transformer_options": transformer_options}
    return clone


def remove_positional_inputs(guider: Any) -> Any:
    """Return a copy of `guider` that applies to a crop."""
    conditioning = {}
    for name, entries in guider.original_conds.items():
        global_entries = [entry for entry in entries if not {"area", "mask"} & set(entry)] or entries
        conditioning[name] = [{k: v for k, v in entry.items() if k not in POSITIONAL_KEYS} for entry in global_entries]
    patches = {name: [p for p in group if not _is_control_patch(p)] for name, group in _get_patches(guider).items()}
    return copy_guider(guider, conditioning, patches)


def select_batch_item(guider: Any, index: int) -> Any:
    """Return a copy of `guider` with the hints, masks and references of the image `index` of its batch."""
    clones: dict[int, Any] = {}  # ComfyUI batches positive with negative only if they share one ControlNet

    def select_rows(value: Any) -> Any:
        if isinstance(value, Tensor):  # ComfyUI repeats a tensor that is shorter than the batch
            return value[index % len(value), None] if value.ndim > 1 and len(value) else value
        if isinstance(value, list):
            return [select_rows(item) for item in value]
        return {key: select_rows(item) for key, item in value.items()} if type(value) is dict else value

    def copy_control(control: Any) -> Any:
        if id(control) not in clones:
            clone = clones[id(control)] = copy.copy(control)
            vars(clone).update(select_rows(vars(control)))
            if getattr(control, "previous_controlnet", None):
                clone.previous_controlnet = copy_control(control.previous_controlnet)
        return clones[id(control)]

    conditioning = select_rows(guider.original_conds)
    for entry in (entry for entries in conditioning.values() for entry in entries if entry.get("control")):
        entry["control"] = copy_control(entry["control"])
    patches = {
        name: [copy_control(patch) if _is_control_patch(patch) else patch for patch in group]
        for name, group in _get_patches(guider).items()
    }
    return copy_guider(guider, conditioning, patches)
