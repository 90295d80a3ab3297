"""A model in one file with no config, as ComfyUI keeps them: FP8 with scales, bare, or floats.

In the current form a `weight` has `weight_scale` and `input_scale` beside it, and is described by
`comfy_quant` or by the file's `_quantization_metadata`. In the earlier form those are
`scale_weight` and `scale_input`, and the file has a `scaled_fp8`. A bare weight is E4M3 or E5M2.
"""
