"""The host's time to trace one EfficientNet-B0 step for XLA, on virtual devices. Nothing is compiled or run.

Each step includes the copy of its batch to the devices, as bytes and cut into their parts.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import ROOT, Row, spread, times
from kitlib.kaggle.notebook import Notebook

BATCH = Notebook(ROOT / "notebooks" / "tpu_starter.ipynb").settings()["batch_size"]
VIRTUAL = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": "8"}
STEPS = 8


def step_seconds(way):
    """The plain way is what a public notebook does: PyTorch's own BatchNorm, clipping and AdamW."""
    import timm
    import torch
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.spmd as spmd

    model = timm.create_model("tf_efficientnet_b0", num_classes=5)
    if way == "plain":
        torch_xla.runtime.use_spmd()
        model, clip = model.to(torch_xla.device()), torch.nn.utils.clip_grad_norm_
        optimizer = torch.optim.AdamW(model.parameters())
        chips = torch_xla.runtime.global_runtime_device_count()
        sharding = spmd.ShardingSpec(spmd.Mesh(list(range(chips)), (chips,), ("batch",)), ("batch", None, None, None))

        def send(images):
            return xm.send_cpu_data_to_device([images], torch_xla.device(), sharding)[0]

    else:
        import kitlib as kit
        from kitlib.session import devices

        device = devices.select("xla")
        optimizer, clip, send = kit.adamw(device.place(model), 1e-3), device.clip, device.put_rows
    batch, took = torch.randint(256, (BATCH, 3, 224, 224), dtype=torch.uint8), []
    for _ in range(1 + STEPS):
        began = time.perf_counter()
        images = send(batch) / 255
        with torch.autocast("xla", torch.bfloat16):
            loss = model(images).float().mean()
        loss.backward()
        clip(list(model.parameters()), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        took.append(time.perf_counter() - began)
    return statistics.median(took[1:])


def rows(data: Path, repeats: int) -> list[Row]:
    if not importlib.util.find_spec("torch_xla"):
        return [("tracing a step for XLA", "not run: it needs torch_xla", "3 times", False)]

    def speed(way):
        command = [sys.executable, "-m", "benchmarks.tracing", way]
        return BATCH / float(subprocess.check_output(command, cwd=ROOT, env=os.environ | VIRTUAL).split()[-1])

    ours, plain = zip(*[(speed("kitlib"), speed("plain")) for _ in range(repeats)], strict=True)
    milliseconds = [spread([1000 * BATCH / value for value in values], ".0f") for values in (ours, plain)]
    print(
        f"\nCopying and tracing a step take {milliseconds[0]} ms, and with PyTorch's own operations {milliseconds[1]}."
    )
    ceiling = f"the ceiling at batch {BATCH}, images a second", spread(ours, ",.0f"), "above 1,200"
    return [
        times("copying and tracing a step against PyTorch's own", ours, plain, 3),
        (*ceiling, statistics.median(ours) > 1200),
    ]


if __name__ == "__main__":
    print(step_seconds(sys.argv[1]), flush=True)
    os._exit(0)  # or the graphs that were traced would be compiled on the way out
