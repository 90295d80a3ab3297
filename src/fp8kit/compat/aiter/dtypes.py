"""AITER's names for types. `fp8` is the current GPU's own E4M3, or OCP's without a GPU.

It is found on use, and is never `uint8`.
"""

from __future__ import annotations

import torch

from fp8kit.devices import fp8_dtype

fp8: torch.dtype  # found on use, because asking the GPU initialises CUDA, which breaks a later fork
fp8_e8m0 = torch.float8_e8m0fnu
fp4x2 = torch.float4_e2m1fn_x2  # no call takes it, but programs compare types with it
fp16 = torch.float16
bf16 = torch.bfloat16
fp32 = torch.float32
i8 = torch.int8
i16 = torch.int16
i32 = torch.int32
i64 = torch.int64
u8 = torch.uint8
u32 = torch.uint32
u64 = torch.uint64


def __getattr__(name: str) -> torch.dtype:
    if name == "fp8":
        return fp8_dtype()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
