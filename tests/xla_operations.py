"""Holds kitlib's operations for XLA to PyTorch's on the CPU, and prints how many gathers a BatchNorm compiles to."""

import copy
import json
import os
import sys
from pathlib import Path

DUMP = Path(sys.argv[1])
os.environ["XLA_FLAGS"] = f"--xla_dump_to={DUMP} --xla_dump_hlo_as_text"

import torch  # noqa: E402
from torch import nn  # noqa: E402

import kitlib as kit  # noqa: E402
from kitlib.session import devices  # noqa: E402

XLA, CPU = devices.select("xla", "fp32"), devices.select("cpu")


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.usual, self.frozen = nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval()
        self.bare = nn.BatchNorm1d(4, affine=False, track_running_stats=False)
        self.head, self.sometimes = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, images, step):
        features = self.bare(self.frozen(self.usual(self.conv(images)).tanh()).tanh().mean((2, 3)))
        return self.head(features) + (self.sometimes(features) if step % 2 else 0)


def trained(model, device, images):
    model = device.place(copy.deepcopy(model))
    optimizer = kit.adamw(model, 0.01, weight_decay=0.1)
    for step in range(4):
        (model(device.put_rows(images + step), step) - step).square().mean().backward()
        device.clip(list(model.parameters()), 2.0)
        optimizer.step()
        optimizer.zero_grad()
        device.flush()
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return [tensor.cpu() for tensor in (*model.state_dict().values(), *moments)]


def gathers(norm, images):
    before = set(DUMP.glob("*after_optimizations.txt"))
    conv, weight = XLA.place(nn.Conv2d(3, 4, 1)), XLA.put(torch.ones(4)).requires_grad_()
    norm(conv(XLA.put_rows(images)), weight).sin().sum().backward()
    XLA.flush()
    compiled = "".join(path.read_text() for path in set(DUMP.glob("*after_optimizations.txt")) - before)
    assert "all-reduce" in compiled
    return compiled.count(" all-gather(")


if __name__ == "__main__":
    torch.manual_seed(0)
    model, images = Norms(), 3 * torch.randn(16, 3, 5, 6) + 2
    torch.testing.assert_close(trained(model, XLA, images), trained(model, CPU, images), atol=2e-4, rtol=1e-3)
    kept = XLA.put(torch.zeros(4)), XLA.put(torch.ones(4))
    norms = {
        "own": lambda values, weight: nn.functional.batch_norm(values, *kept, weight, weight, True),
        "native": lambda values, weight: torch.native_batch_norm(values, weight, weight, *kept, True, 0, 1e-5)[0],
    }
    print(json.dumps({name: gathers(norm, images) for name, norm in norms.items()}))
