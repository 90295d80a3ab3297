"""One FP8 stack for every GPU."""

import torch

from fp8kit.checks import check_version

check_version("PyTorch", torch.__version__, (2, 11))

from fp8kit.devices import fp8_dtype
from fp8kit.ops.cast import cast
from fp8kit.ops.explain import explain
from fp8kit.ops.gemm import gemm
from fp8kit.ops.quantize import quantize
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import use_backend
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

__version__ = "0.1.0"
