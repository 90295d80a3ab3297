"""FP8 checkpoints on disk, to and from QTensors. Nothing here knows a model's architecture."""

from fp8kit.checkpoints.conventions import read_scheme
from fp8kit.checkpoints.folder import find_folder
from fp8kit.checkpoints.model_config import without_quantization
from fp8kit.checkpoints.opening import open_checkpoint
from fp8kit.checkpoints.reader import Checkpoint, StoredLayer
from fp8kit.checkpoints.scales import checked_scale_values, checked_weight
from fp8kit.checkpoints.scheme import LayerScheme, QuantizedLayer, Scheme
from fp8kit.checkpoints.text import read_json
from fp8kit.checkpoints.writer import CheckpointWriter, write_checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointWriter",
    "LayerScheme",
    "QuantizedLayer",
    "Scheme",
    "StoredLayer",
    "checked_scale_values",
    "checked_weight",
    "find_folder",
    "open_checkpoint",
    "read_json",
    "read_scheme",
    "without_quantization",
    "write_checkpoint",
]
