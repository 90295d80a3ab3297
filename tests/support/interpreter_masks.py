"""Triton's interpreter spreads a comparison of scalars as integers, and 3.9 refuses that mask."""

from triton.language import int1
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def mend():
    load = InterpreterBuilder.create_masked_load

    def create_masked_load(self, pointers, mask, *others):
        return load(self, pointers, TensorHandle(mask.data.astype(bool), int1), *others)

    InterpreterBuilder.create_masked_load = create_masked_load
