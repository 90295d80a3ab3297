"""The `vllm` command. Each process that it spawns imports this file too, and gets the kernels."""

import cpu_kernels
from vllm.entrypoints.cli.main import main

cpu_kernels.install()

if __name__ == "__main__":
    main()
