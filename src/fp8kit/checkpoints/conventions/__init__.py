"""One module for each way of describing FP8 weights in a config."""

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
