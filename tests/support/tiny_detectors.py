"""Tiny transformers detectors with random weights."""

import transformers as hf

from count_token import demo

LABEL_CONFIG = {"id2label": dict(enumerate(["apple", "cat", "dog"])), "label2id": {"apple": 0, "cat": 1, "dog": 2}}


def create_tiny_model(family):
    """Return a network with random weights, and its processor."""
    layers = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 12, "d_model": 32}
    layers |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    resnet = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4}
    vit = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    edges = {"shortest_edge": 320, "longest_edge": 500}
    if family == "detr":
        backbone = hf.ResNetConfig(**resnet, out_features=["stage4"])
        config = hf.DetrConfig(backbone_config=backbone, **layers, **LABEL_CONFIG)
        return hf.DetrForObjectDetection(config), hf.DetrImageProcessor(size=edges)
    if family == "yolos":
        config = hf.YolosConfig(**vit, image_size=[320, 512], num_detection_tokens=12, **LABEL_CONFIG)
        return hf.YolosForObjectDetection(config), hf.YolosImageProcessor(size=edges)
    if family == "rt-detr":
        backbone = hf.RTDetrResNetConfig(**resnet, out_indices=[2, 3, 4])
        widths = {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
        config = hf.RTDetrV2Config(backbone_config=backbone, **widths, **layers, **LABEL_CONFIG)
        return hf.RTDetrV2ForObjectDetection(config), hf.RTDetrImageProcessor(size={"height": 320, "width": 320})
    vision_config = vit | {"image_size": 320, "patch_size": 32}
    config = hf.Owlv2Config(text_config=vit, vision_config=vision_config, projection_dim=32)
    tokenizer = hf.CLIPTokenizer.from_pretrained(demo.MODEL_DIRECTORY / "tokenizer_2", model_max_length=16)
    processor = hf.Owlv2Processor(hf.Owlv2ImageProcessor(size={"height": 320, "width": 320}), tokenizer)
    return hf.Owlv2ForObjectDetection(config), processor
