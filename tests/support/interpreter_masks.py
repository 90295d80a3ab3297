"""Triton's interpreter spreads a comparison of scalars as integers, and 3.9 refuses that mask."""

import numpy as np
from triton.language import int1
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def mend():
    load = InterpreterBuilder.create_masked_load

    def create_masked_load(self, pointers, mask, *others, **options):
        mask = TensorHandle(np.asarray(mask.data, bool), int1)
        return load(self, pointers, mask, *others, **options)

    InterpreterBuilder.create_masked_load = create_masked_load
