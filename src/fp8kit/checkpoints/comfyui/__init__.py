"""A model in one file with no config, as ComfyUI keeps them: FP8 with scales, bare, or floats."""
