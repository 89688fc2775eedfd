"""load_quantized: the layouts of published checkpoints, and our quantiser for transformers."""
