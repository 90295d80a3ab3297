"""The ONNX table in docs/accuracy.md: what five published models lose in FP8, on real inputs.

    apt-get download python3-skimage mate-backgrounds opencv-doc fortunes \\
        pocketsphinx-testdata asterisk-core-sounds-en-wav
    for package in *.deb; do dpkg-deb -x "$package" data; done
    python examples/onnx_accuracy.py data work

It needs Debian 12's packages, the `dev` extra and onnxruntime 1.32 or later, and takes about an
hour of one CPU core; `--model` picks one model. Each package's `copyright` file names its authors
and licences. `work` gets each model's ONNX files and inputs, and what is already there is used
again. It fails if a file does not pass `fp8kit verify`.

- ResNet's logits: 42 crops of 14 photos calibrate, and 280 crops of 28 others test. They are not
  ImageNet's.
- The hidden states of BERT and MiniLM, and DistilGPT2's logits: 8 rows of 128 tokens on science
  calibrate, and 16 on law test.
- Whisper's logits along its own transcripts: 3 clips of 12 s calibrate, and 6 from other
  recordings, with 198 tokens, test. Allison Smith's voice is in both sets.

FLOPs are those of the products, vocabulary heads aside. A second table shows how far an unquantised
`Session` is from onnxruntime: 3.9e-04 at most, on outputs of up to 195.1.

The published figures are from the `reference` backend, with PyTorch 2.13, transformers 5.27, onnx
1.24 and onnxruntime 1.32. The H100's are for OCP on every second crop, where the SQNR is 31.9 dB in
float32, 31.7 dB in float16 and 31.3 dB in bfloat16.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx_exports import MODELS, onnx_file
from onnx_inputs import real_inputs

from fp8kit.bench.suites.onnx import count_flops, fp8_share
from fp8kit.cli.options import best_device
from fp8kit.onnx import Session, quantization_report, quantize, read_batches, save_model
from fp8kit.onnx.files.loading import load_model
from fp8kit.onnx.quantizer.reasons import HEAD
from fp8kit.onnx.runtime.interpreter import Interpreter
from fp8kit.onnx.verify.comparison import compare_models
from fp8kit.onnx.verify.measures import OutputComparison
from fp8kit.verify.language_model import silence_logs
from fp8kit.verify.onnx_limits import Limits, failures

ENCODINGS = {"OCP": torch.float8_e4m3fn, "FNUZ": torch.float8_e4m3fnuz}
WITH_LOGITS = ("resnet50", "distilgpt2", "whisper")
HEADINGS = (
    "| Model | Encoding | Products in FP8 | FLOPs in FP8 | SQNR, dB | in onnxruntime "
    "| Top-1 agreement | in onnxruntime | RMS error | Worst node, dB | Passes |\n"
    f"|---|---|{'--:|' * 8}---|"
)


def row(*cells):
    return f"| {' | '.join(cells)} |"


def in_onnxruntime(path, batches):
    """With its default optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [session.run(None, batch)[0] for batch in batches]


class Subject:
    def __init__(self, name, data, work):
        self.name, self.data, self.work = name, data, work
        path = work / f"{name}.onnx"
        if not path.exists():
            save_model(load_model(onnx_file(name)), path)
        self.model = load_model(path)
        self.batches = self.inputs("test")
        self.expected = in_onnxruntime(path, self.batches)

    def inputs(self, part):
        path = self.work / f"{self.name}.{part}.npz"
        if not path.exists():
            np.savez(path, **real_inputs(self.name, self.data, part))
        return read_batches(path, self.model)

    def unquantized_row(self):
        session = Session(self.model)
        pairs = zip(self.batches, self.expected, strict=True)
        difference = np.max([abs(session.run(None, batch)[0] - x).max() for batch, x in pairs])
        peak = max(abs(each).max() for each in self.expected)
        return row(self.name, f"{difference:.1e}", f"{peak:.1f}")

    def quantized_row(self, encoding):
        """And the reasons for which it fails, if there are any."""
        path = self.work / f"{self.name}.{encoding.lower()}.onnx"
        if not path.exists():
            calibration = self.inputs("calibration")
            save_model(quantize(self.model, calibration, dtype=ENCODINGS[encoding]), path)
        quantized = load_model(path)
        findings = compare_models(self.model, quantized, self.batches, best_device())
        (ours,), faults = findings.outputs.values(), failures(findings, Limits())

        comparison = OutputComparison()
        for pair in zip(in_onnxruntime(path, self.batches), self.expected, strict=True):
            comparison.add(*map(torch.from_numpy, pair))
        both = ours, comparison.findings()

        left = quantization_report(quantized).left
        _, flops = count_flops(Interpreter(quantized), self.batches[0])
        but_heads = {name: count for name, count in flops.items() if left.get(name) != HEAD}
        return faults, row(
            self.name,
            encoding,
            f"{len(findings.fp8_nodes)} of {len(flops)}",
            f"{fp8_share(but_heads, findings.fp8_nodes):.1%}",
            *[f"{each.sqnr:.1f}" for each in both],
            *[f"{each.top1_agreement:.1%}" if self.name in WITH_LOGITS else "" for each in both],
            f"{ours.rms_error:.4f}",
            f"{min(node.sqnr for node in findings.nodes.values()):.1f}",
            "no" if faults else "yes",
        )


def main():
    parser = argparse.ArgumentParser(description="Print the ONNX accuracy tables as Markdown.")
    parser.add_argument("data", type=Path, help="the unpacked packages")
    parser.add_argument("work", type=Path, help="a folder for about 3.5 GB")
    parser.add_argument("--model", action="append", choices=list(MODELS), help="default: all")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    silence_logs()

    print(HEADINGS)
    unquantized, passed = [], True
    for name in options.model or MODELS:
        subject = Subject(name, options.data, options.work)
        unquantized.append(subject.unquantized_row())
        for encoding in ENCODINGS:
            faults, line = subject.quantized_row(encoding)
            print(line, flush=True)
            for fault in faults:
                print(f"{name} in {encoding}: {fault}", file=sys.stderr)
            passed &= not faults
    print("\n| Model | Largest difference | Largest output |\n|---|--:|--:|")
    print(*unquantized, sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
