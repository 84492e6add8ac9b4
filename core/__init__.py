"""The pipelines, and the models, prompts, tokens and images that they work on."""
