"""Small models of the usual kinds as PyTorch exports them."""

import io
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional


def exported(model, inputs, outputs, opset=17):
    """`inputs` maps names to (example, dynamic axes), and `outputs` to their dynamic axes."""
    axes = {name: dynamic for name, (_, dynamic) in inputs.items()} | outputs
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            tuple(example for example, _ in inputs.values()),
            file,
            dynamo=False,
            opset_version=opset,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=axes,
        )
    return onnx.load_from_string(file.getvalue())


def with_statistics(model, example):
    """Fresh norms do nothing, and without them the signal of a deep model dies away."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias, 0.2, 0.3)
            norm.momentum = 1.0
    model.train()(example)
    return model.eval()


class Tagger(nn.Module):
    """Two layers in both directions, over padded rows of tokens."""

    def __init__(self, cell):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 12), nn.Linear(32, 7)
        self.cell = cell(12, 16, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(
            self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False
        )
        steps, state = self.cell(packed)
        steps, _ = nn.utils.rnn.pad_packed_sequence(steps, batch_first=True)
        return self.head(steps).log_softmax(-1), state if torch.is_tensor(state) else state[1]


class Streamer(nn.Module):
    """A speech model's step: it takes the last state and gives the next."""

    def __init__(self, cell):
        super().__init__()
        self.front = nn.Conv1d(10, 12, 3, padding=1)
        self.cell, self.head = cell(12, 16), nn.Linear(16, 1)

    def forward(self, frames, state):
        is_lstm = isinstance(self.cell, nn.LSTM)
        steps = self.front(frames).relu().permute(2, 0, 1)
        steps, state = self.cell(steps, tuple(state.chunk(2)) if is_lstm else state)
        return self.head(steps).sigmoid(), torch.cat(state) if is_lstm else state


def convolution(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.SiLU):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride, activation):
        super().__init__()
        wide = 3 * inputs
        self.expand = nn.Sequential(
            convolution(inputs, wide, activation=activation),
            convolution(wide, wide, kernel, stride, wide, activation),
        )
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(wide, 8, 1),
            nn.ReLU(),
            nn.Conv2d(8, wide, 1),
            nn.Hardsigmoid(),
        )
        self.project = convolution(wide, outputs, activation=nn.Identity)
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x):
        wide = self.expand(x)
        y = self.project(wide * self.excite(wide))
        return x + y if self.has_shortcut else y


def mobilenet():
    return nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)),
        convolution(3, 16, 3, 2, activation=nn.Hardswish),
        InvertedResidual(16, 16, 3, 1, nn.ReLU6),
        InvertedResidual(16, 24, 5, 2, nn.Hardswish),
        InvertedResidual(24, 24, 3, 1, nn.Hardswish),
        nn.AvgPool2d(2, ceil_mode=True),
        convolution(24, 64, activation=nn.Hardswish),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(64, 10),
    )


class Detector(nn.Module):
    """As YOLO: split blocks, pooling at several sizes, two levels, and boxes decoded on a grid."""

    BINS, CLASSES = 4, 3

    def __init__(self):
        super().__init__()
        self.stem = convolution(12, 16, 3, 2)
        self.branch, self.join = convolution(8, 8, 3), convolution(24, 16)
        self.down = convolution(16, 16, 3, 2, activation=lambda: nn.LeakyReLU(0.1))
        self.pooled, self.merged = convolution(48, 16), convolution(32, 16, 3)
        self.heads = nn.ModuleList(nn.Conv2d(16, 4 * self.BINS + self.CLASSES, 1) for _ in "12")

    def forward(self, image):
        corners = [image[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]
        left, right = self.stem(torch.cat(corners, 1)).chunk(2, 1)
        fine = self.join(torch.cat([left, right, right + self.branch(right)], 1))
        pools = [self.down(fine)]
        for _ in range(2):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.pooled(torch.cat(pools, 1))
        fine = self.merged(torch.cat([fine, functional.interpolate(coarse, scale_factor=2)], 1))
        levels = zip(self.heads, (fine, coarse), (4, 8), strict=True)
        return torch.cat([self._decoded(head(x), stride) for head, x, stride in levels], 2)

    def _decoded(self, cells, stride):
        batch, _, height, width = cells.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1).float() + 0.5
        bins, classes = cells.flatten(2).split([4 * self.BINS, self.CLASSES], 1)
        shares = bins.reshape(batch, 4, self.BINS, -1).softmax(2)
        before, after = (shares * torch.arange(self.BINS)[:, None]).sum(2).chunk(2, 1)
        boxes = torch.cat([centres - before, centres + after], 1) * stride
        return torch.cat([boxes, classes.sigmoid()], 1)
