"""A mixture of experts in FP8, with each process holding some of the experts.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

Tokens travel to their experts and back by all-to-all: over NCCL on GPUs, over gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

import fp8kit

GELU = fp8kit.Activation("gelu", gated=False)


class ExpertParallelLayer(torch.nn.Module):
    """Build it with the same seed in every process. Rank r keeps the r-th run of the experts."""

    def __init__(self, width, hidden, experts, top_k=2, recipe="rowwise"):
        super().__init__()
        rank, world = dist.get_rank(), dist.get_world_size()
        if experts % world:
            raise ValueError(f"experts must be a multiple of the {world} processes; got {experts}.")
        self.top_k, self.recipe = top_k, recipe
        self.router = torch.nn.Linear(width, experts, bias=False)
        up = torch.randn(experts, hidden, width) * width**-0.5
        down = torch.randn(experts, width, hidden) * hidden**-0.5
        self.up = torch.nn.Parameter(up.chunk(world)[rank].clone())
        self.down = torch.nn.Parameter(down.chunk(world)[rank].clone())

    def forward(self, x):
        world, own_experts = dist.get_world_size(), len(self.up)
        shares, choices = self.router(x).softmax(-1).topk(self.top_k)

        # Sorted by expert, rows are sorted by destination too.
        order = choices.flatten().argsort(stable=True)
        sent = choices.flatten().bincount(minlength=world * own_experts).view(world, own_experts)
        received = torch.empty_like(sent)  # [source, expert]
        dist.all_to_all_single(received, sent)
        sent_rows, received_rows = sent.sum(1).tolist(), received.sum(1).tolist()
        rows = Exchange.apply(x[order // self.top_k], sent_rows, received_rows)

        # Each row that arrives has one expert here. Its share is applied once it is home.
        ids = torch.arange(own_experts, device=x.device).repeat(world)
        ids = ids.repeat_interleave(received.flatten())[:, None]
        rows = fp8kit.fused_moe(
            rows,
            self.up,
            self.down,
            ids,
            x.new_ones(ids.shape),
            activation=GELU,
            recipe=self.recipe,
        )

        rows = Exchange.apply(rows, received_rows, sent_rows)
        rows = rows[order.argsort()].unflatten(0, (len(x), self.top_k))
        return (rows * shares[..., None]).sum(1)

    def average_gradients(self):
        """The experts have seen every process's tokens already; the router only this one's."""
        dist.all_reduce(self.router.weight.grad)
        for parameter in self.parameters():
            parameter.grad /= dist.get_world_size()


class Exchange(torch.autograd.Function):
    """All-to-all of rows. Their gradients go back the way that they came."""

    @staticmethod
    def forward(ctx, rows, sent_rows, received_rows):
        ctx.way_back = received_rows, sent_rows
        arrived = rows.new_empty(sum(received_rows), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received_rows, sent_rows)
        return arrived

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad, *ctx.way_back), None, None


def train(device, steps=60, width=64, tokens=256):
    """Teach the layer a fixed function, and give the loss of each step."""
    torch.manual_seed(0)
    layer = ExpertParallelLayer(width, 2 * width, experts=4 * dist.get_world_size()).to(device)
    teacher = torch.randn(width, width, device=device) * width**-0.5
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-2)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        x = torch.randn(tokens, width, device=device)
        loss = F.mse_loss(layer(x), torch.tanh(x @ teacher))
        optimizer.zero_grad()
        loss.backward()
        layer.average_gradients()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        yield total.item() / dist.get_world_size()


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = "cuda" if on_gpus else "cpu"
    dist.init_process_group("nccl" if on_gpus else "gloo")
    for step, loss in enumerate(train(device), 1):
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step} on {device}: loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
