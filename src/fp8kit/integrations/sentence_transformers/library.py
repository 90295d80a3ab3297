"""sentence-transformers' record. Its transformers models have a record of their own."""

from __future__ import annotations

from collections.abc import Iterator

from torch.nn import Linear, Module

from fp8kit.integrations.model_guards import TRANSFORMERS_CLASS, models_in
from fp8kit.models.layer_kinds import find_heads
from fp8kit.models.libraries import OUTPUT, Library, class_name

_PACKAGE = "sentence_transformers"
_MODEL_CLASSES = {f"{_PACKAGE}.{name}" for name in ("BaseModel", "SentenceTransformer")}


def is_model_class(kind: object) -> bool:
    """Such as SentenceTransformer or CrossEncoder."""
    return isinstance(kind, type) and not _MODEL_CLASSES.isdisjoint(map(class_name, kind.__mro__))


def own_modules(model: Module) -> list[Module]:
    """Those outside its transformers models, such as a `Dense` after the pooling."""
    inner = {part for each in models_in(model, TRANSFORMERS_CLASS) for part in each.modules()}
    return [each for each in model.modules() if each not in inner]


def _kept_layers(model: Module) -> Iterator[tuple[Module, str]]:
    for root in (each for each in model.modules() if is_model_class(type(each))):
        for module in own_modules(root):
            if isinstance(module, Linear):
                yield module, "sentence-transformers stores its own layers in floats"
            for child in module.children():
                if child in models_in(child, TRANSFORMERS_CLASS):
                    yield from ((head, OUTPUT) for head in find_heads(child))


LIBRARY = Library(kept_layers=_kept_layers)
