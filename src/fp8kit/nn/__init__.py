"""Layers that compute in FP8.

`TrainingLinear` keeps a float weight. `Linear` is frozen: it stores FP8 codes, and quantises its
input to their format. Frozen experts stay instances of their own class, and run through `fused_moe`
whatever the model's `experts_implementation`. Both frozen kinds follow these rules:

- `.qweight`, or `.qweight_of(name)` for experts, is the weight as a QTensor. Each gate, up and down
  matrix is scaled on its own, as in checkpoints, with scales repeated over a finer block if need
  be.
- `.weight` is a read-only view for code that reads it, as T5, Mamba and `MultiheadAttention` do.
  Reads dequantise it, except that an eager `F.linear` on it runs in FP8. Writes raise, inside
  `torch.compile` too. It has no memory to share, so take `.weight.clone()` to give its values to
  another tensor.
- `.half()` and `.to(dtype)` change only the bias and the dtype that `.weight` reports.
- Gradients for the input and the bias are computed in the output's type, from the dequantised
  weight.

The experts' activation is fused if it computes what an `Activation` does, and has no parameters,
buffers or hooks. That is settled at conversion, in training too, so change or hook it before then.
Printing the module shows the result. Any other activation, a norm after each expert and a LoRA
adapter run as separate steps.

Llama 4's block gives every token to every expert, so it is converted along with them, and then
multiplies only routed tokens. Its results and router logits keep their form, but a hook on
`experts` sees `(tokens, ids, scores)`, and one on the router must leave at most `top_k` scores
above zero. Experts that are converted without their block, or whose block or router has a `forward`
of its own, run in FP8 on every token.

In a state dict, a frozen weight is a few plain tensors. Those of experts are named after
`gate_up_proj` (or `up_proj`) and `down_proj`:

    weight_data   <name>_data         codes of [N, K], or [E, N, K] even for floats of [E, K, N]
    weight_scale  <name>_scale        float32, or MXFP8's bytes as uint8, in the block's shape
    input_scale   <name>_input_scale  if it is static: one float32, or one for each expert
    weight        <name>              the recipe, as JSON in 256 uint8 on the CPU

Biases keep their keys. A transformers or diffusers model whose first parameter would be FP8 also
gets an empty `dtype_marker`, which keeps `model.dtype` right. On loading:

- A layer takes the recipe, the static scale and the choice of E4M3 or E5M2 that it was saved with,
  and keeps its own encoding, OCP or FNUZ. If no recipe was saved, it keeps its own.
- An embedder or another layer that was left for its place in the model is frozen if the state dict
  has it in FP8. Adapters that it has in FP8 are dequantised.
- A float model refuses the state dict with a size mismatch, in any library and with `strict=False`
  too, because the recipe lies under the float weight's key.
- Float weights, codes without scales and unusable scales raise, with `strict=False` too. Only float
  experts are quantised as they load, with dynamic input scales. Convert with `skip="experts"` to
  keep them float.
- accelerate's `load_checkpoint_and_dispatch` works too, and its `dtype` leaves codes and scales as
  they are. With a `device_map` the codes keep the file's encoding, and the model must have scales
  of the same shapes as the file, static ones included. An MXFP8 model takes a file that is
  regrouped or not.
"""

from fp8kit.nn.frozen.linear import Linear
from fp8kit.nn.training_linear import TrainingLinear

__all__ = ["Linear", "TrainingLinear"]
