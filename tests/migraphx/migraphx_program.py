"""An ONNX model in real MIGraphX: its pass over Q/DQ nodes, and then its CPU target."""

import ctypes
import re
from ctypes import POINTER, byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np

API = ctypes.CDLL("libmigraphx_c.so.3")
TYPES = {2: np.bool_, 3: np.float16, 4: np.float32, 10: np.int32, 11: np.int64}


def call(name, *arguments):
    if getattr(API, f"migraphx_{name}")(*arguments):
        raise RuntimeError(f"migraphx_{name} failed; it has printed why.")


def get(name, *arguments, kind=c_void_p):
    call(name, byref(result := kind()), *arguments)
    return result


def simplify_qdq(program):
    """Only the GPU target runs this pass, and the C interface does not offer it."""
    mapped = re.search(r"libmigraphx\.so\.(\d+)(\d{3})(\d{3})", Path("/proc/self/maps").read_text())
    space = "version_" + "_".join(str(int(part)) for part in mapped.groups())
    symbol = f"_ZNK8migraphx{len(space)}{space}12simplify_qdq5applyERNS0_6moduleE"
    apply = ctypes.CDLL(mapped[0])[symbol]
    apply(ctypes.create_string_buffer(64), get("program_get_main_module", program))


def run(model, feeds):
    """The outputs. It prints the program as the pass has left it."""
    options, content = get("onnx_options_create"), model.SerializeToString()
    parameters, types = get("program_parameters_create"), {v: k for k, v in TYPES.items()}
    for name, x in feeds.items():
        sizes = (c_size_t * x.ndim)(*x.shape), c_size_t(x.ndim)
        call("onnx_options_set_input_parameter_shape", options, name.encode(), *sizes)
        shape = get("shape_create", types[x.dtype.type], *sizes)
        argument = get("argument_create", shape, c_void_p(x.ctypes.data))
        call("program_parameters_add", parameters, name.encode(), argument)
    program = get("parse_onnx_buffer", content, c_size_t(len(content)), options)
    simplify_qdq(program)
    call("program_print", program)
    call("program_compile", program, get("target_create", b"ref"), get("compile_options_create"))
    results = get("program_run", program, parameters)
    count = len(model.graph.output)
    return [_array(get("arguments_get", results, c_size_t(index))) for index in range(count)]


def _array(argument):
    shape = get("argument_shape", argument)
    dtype = np.dtype(TYPES[get("shape_type", shape, kind=ctypes.c_int).value])
    size = get("shape_bytes", shape, kind=c_size_t).value
    content = ctypes.string_at(get("argument_buffer", argument), size)
    strides = [each * dtype.itemsize for each in _sizes("shape_strides", shape)]
    return np.ndarray(_sizes("shape_lengths", shape), dtype, content, strides=strides)


def _sizes(name, shape):
    count = c_size_t()
    return get(name, byref(count), shape, kind=POINTER(c_size_t))[: count.value]
