"""A faster `generate`: a fused decoder, an FP8 cache and replayed steps."""
