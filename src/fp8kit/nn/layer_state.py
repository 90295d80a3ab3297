"""What stands in for a library's own `save_pretrained`, before that replaces any file."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn


def saves_only_adapters(model: object) -> bool:
    """After transformers' `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def refuse_save_pretrained(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "This model has FP8 layers, which its own from_pretrained could not load back. Call "
        "fp8kit.save_pretrained(model, folder) for a transformers model, or save "
        "model.state_dict(). To save float weights, call fp8kit.dequantize_model(model) first."
    )


class SaveOnlyAdapters:
    """It holds the model weakly, since a cycle would keep the weights alive after `del model`."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if not saves_only_adapters(model):
            refuse_save_pretrained()
        return type(model).save_pretrained(model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return SaveOnlyAdapters, (self._model(),)
