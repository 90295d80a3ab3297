import modelopt.torch.quantization as mtq
import numpy as np
import onnx
import pytest
import torch
from modelopt.torch._deploy.utils import OnnxBytes, get_onnx_bytes_and_metadata
from torch import nn

import fp8kit


def by_pytorch(model, x, opset=20):
    torch.onnx.export(model, (x,), "model.onnx", dynamo=False, opset_version=opset)
    return onnx.load("model.onnx")


def for_deployment(model, x):
    """With the weights stored in FP8."""
    files = OnnxBytes.from_bytes(get_onnx_bytes_and_metadata(model, (x,))[0])
    return onnx.load_from_string(files.get_onnx_model_file_bytes())


@pytest.mark.parametrize(
    "export", [by_pytorch, lambda *given: by_pytorch(*given, 17), for_deployment]
)
@torch.no_grad()
def test_its_export_runs_in_fp8_and_gives_its_results(export):
    layers = nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 64), nn.ReLU()
    model, x = nn.Sequential(*layers, nn.Linear(64, 16)).eval(), torch.randn(4, 16, 8, 8)
    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda model: model(x / 2))  # so that some saturate
    expected, exported = model(x).numpy(), export(model, x)
    assert "trt" in {node.domain for node in exported.graph.node}

    session = fp8kit.onnx.Session(exported)
    feeds = {session.get_inputs()[0].name: x.numpy()}
    assert len(session.fp8_nodes) == 3
    assert np.linalg.norm(session.run(None, feeds)[0] - expected) < 0.01 * np.linalg.norm(expected)
    with pytest.raises(ValueError, match="already"):
        fp8kit.onnx.quantize(exported, [feeds])
