"""A small model and its training loop, the same in one process and in two."""

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Linear, Module, Parameter

import fp8kit
from fp8kit.nn.all_gather import gather_in_fp8, keep_state_plain

WIDTH, TOKENS, STEPS = 24, 16, 3


class Experts(Module):
    def __init__(self):
        super().__init__()
        self.up = Parameter(torch.randn(3, 20, WIDTH) / 5)  # uneven shards
        self.down = Parameter(torch.randn(4, 20, WIDTH) / 5)  # stored [E, K, N]
        self.settings = None

    def forward(self, x):
        ends = torch.tensor([5, 5, 11, len(x)], dtype=torch.int32, device=x.device)
        x = fp8kit.grouped_linear(x, self.up, ends[1:], **self.settings)
        return fp8kit.grouped_linear(x.tanh(), self.down.mT, ends, **self.settings)


class Dense(Module):
    def __init__(self):
        super().__init__()
        self.up = Linear(WIDTH, 256)  # shards of whole 128x128 blocks
        self.middle = Linear(256, 259)  # uneven shards, which cut the second block
        self.down = Linear(259, WIDTH, bias=False)  # even shards of one block

    def forward(self, x):
        return self.down(self.middle(self.up(x).tanh()).tanh())


class Model(Module):
    def __init__(self):
        super().__init__()
        self.dense, self.experts = Dense(), Experts()
        self.gate = Linear(WIDTH, 1, bias=False)  # the second shard is empty

    def forward(self, x):
        x = x + self.dense(x)
        return x + self.experts(x) * self.gate(x).sigmoid()


def plain_model():
    torch.manual_seed(0)
    return Model()


def converted(model, recipe="rowwise", dtype=None, gather=False):
    settings = {"recipe": recipe, "dtype": dtype}
    for part in (model.dense, model.gate):
        fp8kit.prepare_training(part, **settings, fp8_all_gather=gather)
    model.experts.settings = settings
    if gather:
        gather_in_fp8(model.experts.up, recipe, dtype)
        gather_in_fp8(model.experts.down, recipe, dtype, transposed=True)
        keep_state_plain(model.experts)
    return model


def optimizer_for(model, lr=3e-3, **options):
    return torch.optim.AdamW(model.parameters(), lr=lr, **options)


def train(model, batches, optimizer=None, steps=STEPS, before_batch=None, device="cpu"):
    """Each step averages the gradients of the numbered `batches`."""
    optimizer = optimizer or optimizer_for(model)
    losses, first_gradients = [], None
    for _ in range(steps):
        optimizer.zero_grad()
        for batch in batches:
            if before_batch:
                before_batch(batch)
            x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(batch))
            loss = (model(x.to(device)) - x.flip(1).to(device)).square().mean()
            (loss / len(batches)).backward()
            losses.append(loss.item())
        first_gradients = first_gradients or [whole(each.grad) for each in model.parameters()]
        optimizer.step()
    return {"losses": torch.tensor(losses).view(steps, -1), "gradients": first_gradients}


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to("cpu", copy=True)


def refusal(call):
    try:
        call()
    except (TypeError, ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return "nothing raised"
