"""Small ONNX models written as text, and what onnxruntime makes of them."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from fp8kit.onnx import Session

ONNXRUNTIME_RELEASE = tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])
# Python 3.10 gets 1.23 at most. Where that is wrong or has no kernel, ONNX's evaluator stands in.
OLD_ONNXRUNTIME = ONNXRUNTIME_RELEASE < (1, 30)


def header(opset=21):
    return f'opset_import: ["" : {opset}, "local" : 1, "com.example" : 1]'


def model_of(text, opset=21, **initializers):
    model = onnx.parser.parse_model(f"<ir_version: 10, {header(opset)}>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in initializers.items())
    return model


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def oracle(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def assert_like_onnxruntime(model, device, *feeds, tolerance=1e-5, **options):
    """Three rounds, so that each of the feeds meets a kept program, a capture and a replay."""
    session, reference = Session(model, device, **options), oracle(model)
    for each in feeds * 3:
        for ours, theirs in zip(session.run(None, each), reference.run(None, each), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
    return session


# Sizes decide a reshape, a causal mask, a scale and an index, as in an exported decoder.
ATTENTION = """
g (float[batch, tokens, 8] x) => (float[batch, tokens, 8] y, float[batch, 8] last, int64[3] sizes)
<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1},
 int64[1] rest = {-1}, float hidden = {-3.4e38}, float open = {0}> {
    sizes = Shape(x)
    tokens = Gather(sizes, one)
    positions = Range(zero, tokens, one)
    rows = Unsqueeze(positions, second)
    seen = LessOrEqual(positions, rows)
    mask = Where(seen, open, hidden)
    count = Cast<to = 1>(tokens)
    root = Sqrt(count)
    keys = MatMul(x, weight)
    turned = Transpose<perm = [0, 2, 1]>(keys)
    raw = MatMul(x, turned)
    scaled = Div(raw, root)
    masked = Add(scaled, mask)
    shares = Softmax(masked)
    mixed = MatMul(shares, x)
    leading = Shape<end = 2>(mixed)
    target = Concat<axis = 0>(leading, rest)
    y = Reshape(mixed, target)
    final = Sub(tokens, one)
    last = Gather<axis = 1>(y, final)
}"""


def attention_model():
    return model_of(ATTENTION, weight=floats(8, 8, seed=9) / 4)
