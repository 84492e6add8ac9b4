"""Store CLIP's embeddings of `counters/vocabulary.txt`: `python -m scripts.embed_vocabulary`."""

import torch
from safetensors.torch import save_file

from count_token.counters.clip import load_clip
from count_token.counters.naming import VOCABULARY, VOCABULARY_EMBEDDINGS_PATH, encode_noun

if __name__ == "__main__":
    clip = load_clip("ViT-B-32")
    embeddings = torch.stack([encode_noun(clip, word) for word in VOCABULARY])
    save_file({"embeddings": embeddings.half()}, VOCABULARY_EMBEDDINGS_PATH)
