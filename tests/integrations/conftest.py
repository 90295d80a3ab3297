import importlib
import operator

import pytest

from fp8kit import integrations
from fp8kit.integrations import patching

PATCHED = {
    "accelerate.utils.modeling": ["set_module_tensor_to_device", "offload_weight"],
    "diffusers": ["ModelMixin.save_pretrained"],
    "fp8kit.nn.frozen.module": ["FrozenModule.named_parameters"],
    "peft.peft_model": ["set_peft_model_state_dict"],
    "peft.tuners.lora": ["ParamWrapper._activate_lora"],
    "peft.tuners.tuners_utils": ["BaseTuner.inject_adapter", "clone_module"],
    "peft.utils": ["ModulesToSaveWrapper.update"],
    "transformers": ["PreTrainedModel.save_pretrained"],
}


@pytest.fixture
def forget_patches(monkeypatch):
    """Calling it leaves the libraries as if they had been imported only at that moment."""

    def forget():
        for module, paths in PATCHED.items():
            for path in paths:
                owner, (parent, _, name) = importlib.import_module(module), path.rpartition(".")
                owner = operator.attrgetter(parent)(owner) if parent else owner
                if hasattr(function := getattr(owner, name), "fp8kit_wrapper"):
                    monkeypatch.setattr(owner, name, function.__wrapped__)
        waiting = {each.IMPORTED_WITH: each.patch for each in integrations.INTEGRATIONS}
        monkeypatch.setattr(patching, "_waiting", waiting)

    return forget
