"""One module for each way of describing FP8 weights in a config.

Each names the layers that are left out in its own way:

- `compressed-tensors`: `ignore`, with names, or regexes after `re:`. Schemes go by config group.
- `fp8` and `mxfp8`: `ignored_layers` or `modules_to_not_convert`, with names, their first or last
  parts, or regexes.
- `mxfp4`: all but the experts.
- `fbgemm_fp8`: `modules_to_not_convert`.
- `quark`: `exclude`, with names, or regexes after `re:`. Schemes go by layer.
- `modelopt`: `ignore` or `exclude_modules`, with globs.
- `torchao`: those that are stored in floats. Schemes may go by `FqnToConfig`.

Inputs may be static, dynamic or not quantised under `compressed-tensors`, `quark` and `modelopt`.
Under `fp8` they are static or dynamic, per tensor or in groups, and under `mxfp8` dynamic.
`fbgemm_fp8` scales each token, up to `activation_scale_ub`. `torchao` has dynamic ones, up to
`activation_value_ub`, or none that are quantised, like `mxfp4`.

Neither convention that is written can name an `amax_limit` or every input block, so those are kept
under `fp8kit_inputs` in `quantization_config`. MXFP8 is written as compressed-tensors'
`mxfp8-quantized`, also from a model that was regrouped for its card.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fp8kit.checkpoints.conventions import (
    compressed_tensors,
    fbgemm,
    fp8,
    microscaling,
    modelopt,
    quark,
    torchao,
)
from fp8kit.checkpoints.conventions.settings import Settings
from fp8kit.checkpoints.refusals import OWN_METHOD_PREFIX
from fp8kit.checkpoints.scheme import Contents, LayerScheme, Scheme
from fp8kit.recipes import Recipe

READERS = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "fbgemm_fp8": fbgemm.read,
    "quark": quark.read,
    "modelopt": modelopt.read,
    "torchao": torchao.read,
    "mxfp8": microscaling.read_mxfp8,
    "mxfp4": microscaling.read_mxfp4,
}


class Writable(NamedTuple):
    """`stored_as(recipe, static_input)` is the nearest scheme that it has, or raises."""

    stored_as: Callable[[Recipe, bool], LayerScheme]
    describe: Callable[[Contents], dict[str, Any]]
    scalar_shape: tuple[int, ...]


WRITERS = {
    "compressed-tensors": Writable(compressed_tensors.stored_as, compressed_tensors.describe, (1,)),
    "fp8": Writable(fp8.stored_as, fp8.describe, ()),
}


def read_scheme(quantization_config: Mapping[str, Any]) -> Scheme:
    """The scheme of a `quantization_config`, or of hf_quant_config.json. Any other kind raises."""
    settings = Settings(quantization_config, "quantization_config")
    is_modelopt = "quantization" in settings or "quant_algo" in settings
    own = {OWN_METHOD_PREFIX + name: name for name in WRITERS}
    method = own.get(str(settings.get("quant_method"))) or settings.choice(
        "quant_method", READERS, "modelopt" if is_modelopt else None
    )
    return READERS[method](settings)


def check_writable(convention: str) -> None:
    if convention not in WRITERS:
        raise ValueError(f"convention must be one of {', '.join(WRITERS)}; got {convention!r}.")
