"""python -m distributed_runs FOLDER RANK [WORD]: one rank's part in each run named with WORD."""

import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.distributed_runs import data_parallel, expert_parallel, tensor_parallel

folder, rank, word = Path(sys.argv[1]), int(sys.argv[2]), "".join(sys.argv[3:])
torch.set_num_threads(1)
dist.init_process_group(
    "gloo",
    init_method=(folder / "rendezvous").as_uri(),
    rank=rank,
    world_size=2,
    timeout=timedelta(seconds=120),
)
results = {}
for name, run in (data_parallel.runs(folder) | tensor_parallel.RUNS | expert_parallel.RUNS).items():
    if word in name:
        torch.manual_seed(0)
        try:
            results[name] = run()
        except Exception:
            results[name] = RuntimeError(traceback.format_exc())
torch.save(results, folder / f"rank{rank}.pt")
dist.barrier()
dist.destroy_process_group()
