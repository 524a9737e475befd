"""Under torchrun: whatever a loop does with its layers, each step's gradients are the sum of both processes' own."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import kitlib as kit
from kitlib.base import ranks


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.unused, self.of_one_rank, self.thawed, self.twice = (nn.Linear(4, 4) for _ in range(4))
        self.head = nn.Linear(4, 1).double()
        self.thawed.requires_grad_(False)

    def forward(self, images, step):
        values = self.thawed(self.conv(images).mean((2, 3)))
        values = self.of_one_rank(values) if ranks.rank() == step % 3 else values
        for _ in range(2):
            values = checkpoint(self.twice, values, use_reentrant=step % 2 == 1)
        return self.head(values.double()).square().mean()


def expected(model, images, step):
    model = copy.deepcopy(model)
    (model(images, step) / 2).backward()
    each = [None, None]
    dist.all_gather_object(each, [parameter.grad for parameter in model.parameters()])
    present = [[gradient for gradient in pair if gradient is not None] for pair in zip(*each, strict=True)]
    return [sum(gradients) if gradients else None for gradients in present]


with kit.Session(sys.argv[1], device="cpu") as session:
    model, seen = session.place(Layers()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: seen.append([copy.copy(item.grad) for item in model.parameters()]))
    session.keep(model=model, optimizer=optimizer)
    for epoch in session.epochs(2):
        model.conv.requires_grad_(not (epoch and ranks.rank()))  # frozen in one process only
        for step, images in enumerate(session.batches(torch.utils.data.DataLoader(torch.rand(24, 3, 4, 4), 2))):
            model.thawed.requires_grad_(step >= 2 + ranks.rank())
            images = (images + ranks.rank()).requires_grad_()
            wanted = expected(model, images, step)
            session.step(model(images, step), optimizer)
            torch.testing.assert_close(seen[-1], wanted)
assert len(seen) >= 12
