"""Which backend, kernel and tile serve a call. Pure Python: no GPU is needed to plan for one."""
