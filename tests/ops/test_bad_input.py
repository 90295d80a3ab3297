"""A wrong argument raises, and the message names it, what came and what is needed."""

import pytest
import torch

import fp8kit
from fp8kit import (
    QTensor,
    Recipe,
    cast,
    explain,
    gemm,
    grouped_gemm,
    grouped_linear,
    linear,
    quantize,
    quantize_model,
)
from tests.support import E4M3, INF, NAN, random_operand

X, ONE = torch.ones(4, 8), torch.ones(())
A, B = random_operand((4, 8)), random_operand((6, 8))
OUT = torch.zeros(4, 6, dtype=torch.bfloat16)
STACK, W, ENDS = random_operand((2, 6, 8)), torch.ones(2, 6, 8), torch.tensor([1, 4]).int()

CASES = [
    (lambda: cast([1.0], E4M3), TypeError, "x must be a torch.Tensor; got list"),
    (lambda: cast(X.int(), E4M3), TypeError, "x.dtype must be one of .*float32.*got torch.int32"),
    (lambda: cast(X, torch.uint8), TypeError, "dtype must be one of .*e4m3fn.*got torch.uint8"),
    (lambda: quantize(X, "e4m3"), TypeError, "dtype must be one of .*got 'e4m3'"),
    (lambda: quantize(A.data), TypeError, "x.dtype must be .*got torch.float8_e4m3fn"),
    (lambda: quantize(X.to_sparse()), TypeError, "x must be a dense tensor"),
    (lambda: quantize(X, block="rows"), ValueError, "block must be 'tensor', .*got 'rows'"),
    (lambda: quantize(X, block=128), ValueError, "block must be .*got 128"),
    (lambda: quantize(X, block=(0, 128)), ValueError, r"positive integers.*got \(0, 128\)"),
    (lambda: quantize(X, block=(1, 1.5)), ValueError, r"positive integers.*got \(1, 1.5\)"),
    (lambda: quantize(X[0], block="column"), ValueError, r"2 or more dimensions; got shape \(8,\)"),
    (lambda: quantize(X, scale=0), ValueError, "scale must be a positive, finite, normal.*got 0"),
    (lambda: quantize(X, scale=-1.0), ValueError, "scale must be a positive.*got -1.0"),
    (lambda: quantize(X, scale=NAN), ValueError, "scale must be a positive.*got nan"),
    (lambda: quantize(X, scale=INF), ValueError, "scale must be a positive.*got inf"),
    (lambda: quantize(X, scale=1e-40), ValueError, "scale must be a positive.*got 1e-40"),
    (lambda: quantize(X, scale=3e38, pow2=True), ValueError, r"scale must be at most 2\^127"),
    (lambda: quantize(X, scale="1"), TypeError, "scale must be a number; got str"),
    (lambda: quantize(X, scale=torch.ones(4)), ValueError, r"scale .* \(4, 1\).*got \(4,\)"),
    (lambda: quantize(X, scale=ONE.bfloat16()), TypeError, "scale.dtype .*float32.*bfloat16"),
    (lambda: quantize(X, scale=ONE.to("meta")), ValueError, "scale must be on .*cpu; got meta"),
    (lambda: quantize(X, amax_limit=0), ValueError, "amax_limit must be a positive.*got 0"),
    (lambda: quantize(X, scale=1, amax_limit=1), ValueError, "amax_limit must be None when scale"),
    (lambda: QTensor(X.byte(), ONE, "row"), TypeError, "data.dtype .*e4m3fn.*got torch.uint8"),
    (lambda: QTensor(A.data, 1.0, "row"), TypeError, "scale must be a torch.Tensor; got float"),
    (lambda: QTensor(A.data, A.scale, (2, 2)), ValueError, r"scale .* \(2, 4\).*got \(4, 1\)"),
    (lambda: QTensor(A.data, ONE, "row", preshuffled=True), ValueError, r"data .* \(16, 32\)"),
    (lambda: QTensor(A.data, ONE, "row", shape=(4, 4)), ValueError, r"data .*got \(4, 8\)"),
    (lambda: A.to(torch.float16), TypeError, "device must be .*got torch.float16"),
    (lambda: A.dequantize(torch.int8), TypeError, "dtype must be .*got torch.int8"),
    (lambda: A.to_format(torch.int8), TypeError, "dtype must be .*got torch.int8"),
    (lambda: gemm(X, B), TypeError, "a must be a QTensor.*got Tensor"),
    (lambda: gemm(A, B.data), TypeError, "b must be a QTensor.*got Tensor"),
    (lambda: gemm(A, B.mT), ValueError, r"b \(N, K\); got \(4, 8\) and \(8, 6\)"),
    (lambda: gemm(A, random_operand((2, 6, 8))), ValueError, r"b \(N, K\); got .*\(2, 6, 8\)"),
    (lambda: gemm(A, B.to("meta")), ValueError, "b must be on the same device as a, cpu; got meta"),
    (lambda: gemm(A, B, bias=torch.ones(4)), ValueError, r"bias .* \(6,\).*got \(4,\)"),
    (lambda: gemm(A, B, bias=torch.ones(6).int()), TypeError, "bias.dtype .*got torch.int32"),
    (lambda: gemm(A, B, bias=torch.ones(6, device="meta")), ValueError, "bias must be on .*meta"),
    (lambda: gemm(A, B, out_dtype=E4M3), TypeError, "out_dtype .*bfloat16.*got torch.float8"),
    (lambda: gemm(A, B, out=OUT.T), ValueError, r"out must have shape \(4, 6\); got \(6, 4\)"),
    (lambda: gemm(A, B, out=OUT.float()), TypeError, "out .*bfloat16; got torch.float32"),
    (lambda: gemm(A, B, out=OUT.to("meta")), ValueError, "out must be on .*cpu; got meta"),
    (lambda: gemm(A, B, out=OUT[0].expand(4, 6)), ValueError, r"out .*got strides \(0, 1\)"),
    (lambda: gemm(A, B, out=OUT.clone().requires_grad_()), ValueError, "out must not require"),
    (lambda: explain(A, B, target=9.0), TypeError, "target must be a device or a name.*got float"),
    (lambda: linear(X.long(), B), TypeError, "x.dtype must be .*got torch.int64"),
    (lambda: linear(X, B.data), TypeError, "weight.dtype must be .*got torch.float8_e4m3fn"),
    (lambda: linear(X.T, B), ValueError, r"weight \(N, K\); got \(8, 4\) and \(6, 8\)"),
    (lambda: linear(X, B, recipe="fast"), ValueError, "recipe .*rowwise.*got 'fast'"),
    (lambda: linear(X, B, input_scale=0), ValueError, "input_scale must be a positive.*got 0"),
    (lambda: linear(X, B, input_scale=X), ValueError, r"input_scale .* \(4, 1\).*got \(4, 8\)"),
    (lambda: linear(A, B, input_scale=1), ValueError, "input_scale must be None when x is quant"),
    (lambda: linear(X, B, recipe="weight_only", input_scale=1), ValueError, "input_scale must"),
    (lambda: linear(X, W), ValueError, r"weight \(N, K\); got \(4, 8\) and \(2, 6, 8\)"),
    (lambda: linear(X, W[0].double()), TypeError, "weight.dtype must be .*got torch.float64"),
    (lambda: linear(X, W[0], dtype=torch.uint8), TypeError, "dtype must be .*got torch.uint8"),
    (lambda: grouped_gemm(X, STACK, ENDS), TypeError, "a must be a QTensor.*got Tensor"),
    (lambda: grouped_gemm(A, W, ENDS), TypeError, "b must be a QTensor.*got Tensor"),
    (lambda: grouped_gemm(A, B, ENDS), ValueError, r"b \(E, N, K\); got \(4, 8\) and \(6, 8\)"),
    (lambda: grouped_gemm(A, STACK.mT, ENDS), ValueError, r"got .*\(2, 8, 6\).*transpose it"),
    (lambda: grouped_gemm(STACK, STACK, ENDS), ValueError, r"a .* \(M, K\).*got \(2, 6, 8\) and"),
    (lambda: grouped_gemm(A, STACK.to("meta"), ENDS), ValueError, "b must be on .*cpu; got meta"),
    (lambda: grouped_gemm(A, STACK, ENDS, bias=W[0, :, 0]), ValueError, r"bias .*6\).*got \(6,\)"),
    (lambda: grouped_gemm(A, STACK, ENDS, out_dtype=E4M3), TypeError, "out_dtype .*torch.float8"),
    (lambda: grouped_linear(X, W[0], ENDS), ValueError, r"weight \(E, N, K\); got .*\(6, 8\)"),
    (lambda: grouped_linear(X[0], W, ENDS), ValueError, r"x must have shape \(M, K\).*got \(8,\)"),
    (lambda: grouped_linear(X.long(), W, ENDS), TypeError, "x.dtype must be .*got torch.int64"),
    (lambda: grouped_linear(X, STACK.data, ENDS), TypeError, "weight.dtype .*got torch.float8"),
    (lambda: grouped_linear(X, W, ENDS, W[0]), ValueError, r"bias .* \(2, 6\).*got \(6, 8\)"),
    (lambda: grouped_linear(X, W, ENDS, recipe="fast"), ValueError, "recipe .*got 'fast'"),
    (lambda: grouped_linear(X, W, ENDS, input_scale=0), ValueError, "input_scale .*got 0"),
    (lambda: grouped_linear(A, W, ENDS, input_scale=1), ValueError, "input_scale must be None"),
    (lambda: Recipe("rows"), ValueError, "weight_block must be .*got 'rows'"),
    (lambda: Recipe(amax_limit=-1), ValueError, "amax_limit must be a positive.*got -1"),
    (lambda: fp8kit.fp8_dtype("cpu", "e3m4"), ValueError, "kind must be 'e4m3' or .*got 'e3m4'"),
    (lambda: fp8kit.use_backend("fast").__enter__(), ValueError, "name .*portable.*got 'fast'"),
    (lambda: fp8kit.nn.Linear.from_float(torch.nn.ReLU()), TypeError, r"linear .*got ReLU\(\)"),
    (lambda: fp8kit.nn.Linear(B, recipe="blockwise"), ValueError, "qweight .*got 'row'"),
    (lambda: quantize_model("gpt2"), TypeError, "model must be a torch.nn.Module; got str"),
    (lambda: quantize_model(torch.nn.ReLU(), recipe="x"), ValueError, "recipe .*got 'x'"),
    (lambda: quantize_model(torch.nn.ReLU(), skip=[3]), TypeError, "skip must be names.*got 3"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES)
def test_the_error_names_the_argument(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_refused_call_leaves_out_alone():
    out = torch.full((4, 6), 7.0)
    with pytest.raises(ValueError, match="bias"):
        gemm(A, B, bias=torch.ones(5), out_dtype=torch.float32, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("offsets", "kind", "message"),
    [
        (None, TypeError, "offsets must be a torch.Tensor; got NoneType"),
        ([1, 4], TypeError, "offsets must be a torch.Tensor; got list"),
        (ENDS.long(), TypeError, "offsets.dtype must be .*int32; got torch.int64"),
        (ENDS.float(), TypeError, "offsets.dtype must be .*int32; got torch.float32"),
        (ENDS.new_tensor([0, 1, 4]), ValueError, r"offsets .* \(2,\).*no leading 0; got \(3,\)"),
        (ENDS[None], ValueError, r"offsets must have shape \(2,\).*got \(1, 2\)"),
        (ENDS.to("meta"), ValueError, "offsets must be on .*cpu; got meta"),
    ],
)
def test_offsets_of_the_wrong_type_shape_or_device(offsets, kind, message):
    for call, a, b in [(grouped_gemm, A, STACK), (grouped_linear, X, W)]:
        with pytest.raises(kind, match=message):
            call(a, b, offsets)
