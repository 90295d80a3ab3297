"""transformers' own `save_pretrained` would store a frozen layer under keys that nothing loads."""

from __future__ import annotations

import inspect
import traceback
from typing import NoReturn


def is_inside_save_pretrained() -> bool:
    """A layer cannot see the model that holds it, and transformers has no hook for this.

    A model with adapters does not count, because only those are saved.
    """
    return any(
        frame.f_code.co_name == "save_pretrained"
        and frame.f_globals.get("__name__") == "transformers.modeling_utils"
        and not saves_only_adapters(frame.f_locals.get("self"))
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def saves_only_adapters(model: object) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def refuse_save_pretrained(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "transformers would load this model's FP8 layers back as random weights. Call "
        "fp8kit.save_pretrained(model, folder), or save model.state_dict()."
    )
