"""A pipeline holds several models but is no module. The converters see it as one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from fp8kit.models.libraries import LIBRARIES, Component


class Pipeline(Module):
    """Its children are the pipeline's models, so a layer's name begins with that of its model."""

    def __init__(self, pipeline: Any, components: Mapping[str, Component]) -> None:
        super().__init__()
        self.pipeline, self.components = pipeline, list(components.values())
        for name, component in components.items():
            self.add_module(name, component.model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.pipeline(*args, **kwargs)


def as_module(model: object) -> Module:
    if isinstance(model, Module):
        return model
    for library in LIBRARIES:
        if components := library.components(model):
            return Pipeline(model, components)
    raise TypeError(
        f"model must be a torch.nn.Module; got {type(model).__name__}. A diffusers pipeline "
        "will do too."
    )


def models_of(model: Module) -> list[Module]:
    return list(model.children()) if isinstance(model, Pipeline) else [model]


def outside_of(model: Module, *kinds: str) -> set[Module]:
    """The modules in a pipeline's components of any other kind."""
    components = model.components if isinstance(model, Pipeline) else []
    return {part for each in components if each.kind not in kinds for part in each.model.modules()}
