"""torchao's tensor-parallel styles. Converted layers take DTensors, so these are PyTorch's own.

Activations travel in high precision, and each rank scales its own shards.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from fp8kit.checks import check_dtype

Float8ColwiseParallel = ColwiseParallel
Float8RowwiseParallel = RowwiseParallel


class PrepareFloat8ModuleInput(PrepareModuleInput):
    """Each layer quantises its own input, so none has to lend its configuration."""

    def __init__(
        self,
        *,
        float8_dtype: torch.dtype = torch.float8_e4m3fn,
        fwd_config_submodule_fqn: str | None = None,
        **layouts: Any,
    ) -> None:
        check_dtype("float8_dtype", float8_dtype, (torch.float8_e4m3fn, torch.float8_e4m3fnuz))
        super().__init__(**layouts)
