"""What each tensor in a diffusers model's folder is to that model, which is built empty."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fp8kit.checkpoints import Checkpoint, CheckpointWriter
from fp8kit.integrations.diffusers import configs
from fp8kit.integrations.diffusers.library import DEQUANTIZED_KEY
from fp8kit.integrations.diffusers.saving import describe_layers
from fp8kit.integrations.diffusers.stored import StoredModel
from fp8kit.integrations.quantizing.roles import Role, Roles
from fp8kit.models.layer_kinds import is_linear
from fp8kit.models.layer_selection import ReasonsToLeave, Skip, skip_rule


class DiffusersRoles(Roles):
    """It chooses the layers that `quantize_model` would, if the config fits the weights."""

    dequantized_key = DEQUANTIZED_KEY

    def __init__(self, checkpoint: Checkpoint, skip: Skip, model_class: type | None = None) -> None:
        model_class = configs.model_class_of(checkpoint.config, model_class, checkpoint.path)
        with torch.device("meta"):
            model = configs.empty_model(model_class, checkpoint.config, torch.float32)
        StoredModel(checkpoint).check_fit(model)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._is_skipped, self._reasons = skip_rule(skip, model), ReasonsToLeave(model)

    def role(self, name: str) -> Role:
        path, _, leaf = name.rpartition(".")
        module = self._modules.get(path)
        if module is None or leaf != "weight" or not is_linear(module):
            return Role("other")
        reason = "skipped" if self._is_skipped(path, module) else self._reasons.of(module)
        return Role("left", reason) if reason else Role("matrix")

    def describe(self, writer: CheckpointWriter, owners: Mapping[str, str]) -> None:
        describe_layers(writer)
