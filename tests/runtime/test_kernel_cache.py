"""A kernel that one program has compiled is found on disk by the next."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from fp8kit.runtime.launches import constant

PROGRAM = """
import importlib, json, pkgutil, sys
import fp8kit.backends
from triton.runtime import JITFunction
from fp8kit.runtime import launcher

kernels = {}
for module in pkgutil.walk_packages(fp8kit.backends.__path__, "fp8kit.backends."):
    for name, each in vars(importlib.import_module(module.name)).items():
        if isinstance(each, JITFunction) and each.__module__ == module.name:
            kernels[f"{module.name}.{name}"] = each
JITFunction.run = lambda *_, **__: None
keys, ambiguous = {}, []
for name, kernel in sorted(kernels.items(), reverse=sys.argv[1] == "backwards"):
    launcher(kernel, 1)()
    keys[name], values = kernel.cache_key, {}
    for (constant, _), (value, _) in kernel.used_global_vals.items():
        if values.setdefault(constant, repr(value)) != repr(value):
            ambiguous.append(f"{constant} in {name}")
print(json.dumps([keys, ambiguous]))
"""


def keys_when_launched(order):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", PROGRAM, order], env=environment)
    )


@pytest.mark.slow
def test_keys_do_not_depend_on_the_order_of_launches():
    (keys, ambiguous), (other_keys, _) = map(keys_when_launched, ("forwards", "backwards"))
    assert len(keys) > 100
    assert keys == other_keys
    assert ambiguous == []  # Triton orders constants of one name by their modules' addresses


def test_a_kernel_is_compiled_again_if_a_property_of_its_constant_has_changed():
    def constant_of_a_release(steps_ahead):
        @dataclass(frozen=True)
        class Config:
            stages: int

            @property
            def in_flight(self):
                return self.stages - steps_ahead

        return constant(Config(4))

    old, same, new = map(constant_of_a_release, (1, 1, 2))
    assert (old.in_flight, new.in_flight) == (3, 2)
    assert str(old) == str(same) != str(new)  # which Triton makes part of its key
