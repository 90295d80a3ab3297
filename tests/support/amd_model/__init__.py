"""Runs the LLVM IR that Triton compiles for an AMD card on this CPU.

It checks layouts, addresses, barriers and lowering. It says nothing about machine code, wait
counts, the rounding of the hardware's sums, or speed, and the instruction models are our own.
"""
