"""A loop under `kit.Session` that runs on any device, and checks as it goes that all is where it belongs."""

import contextlib
import json
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import kitlib as kit

ROWS, BATCH_SIZE, EPOCHS = 37, 16, 2  # three steps an epoch, the last one of five rows


class Noisy(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        boxes = torch.ones(1 + row % 3, 4)
        return {"image": torch.randn(3, 4, 4) + row % 2, "label": row % 2, "boxes": boxes, "name": str(row)}


def ragged(examples):
    batch = {key: [example[key] for example in examples] for key in examples[0]}
    return batch | {"image": torch.stack(batch["image"]), "label": torch.tensor(batch["label"])}


def train(out, device, watch=lambda batch: contextlib.nullcontext(), **options):
    """Returns whether it paused, and the bytes of the weights and notes. `watch` is entered round each step."""
    torch.manual_seed(0)
    loader = DataLoader(Noisy(), BATCH_SIZE, shuffle=True, collate_fn=ragged)
    with kit.Session(out, device=device, clip=1.0, **options) as session:
        model = session.place(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(0.3), nn.Flatten(), nn.Linear(16, 2)))
        where = model[0].weight.device
        optimizer = kit.adamw(model, 0.01)
        schedule = kit.cosine(optimizer, 3 * EPOCHS)
        notes = {"loss": torch.zeros(1).to(where), "rows": torch.zeros(1)}
        session.keep(model=model, optimizer=optimizer, schedule=schedule, notes=notes)
        assert (where.type, notes["loss"].device, notes["rows"].device.type) == (device, where, "cpu")
        for _ in session.epochs(EPOCHS):
            for batch in session.batches(loader):
                assert {tensor.device for tensor in (batch["image"], batch["label"], *batch["boxes"])} == {where}
                with watch(batch):
                    with session.autocast():
                        outputs = model(batch["image"])
                    loss = nn.functional.cross_entropy(outputs.float(), batch["label"])
                    session.step(loss, optimizer, schedule)
                    notes["loss"] += loss.detach()
                notes["rows"] += len(batch["name"])
                assert outputs.dtype == (torch.bfloat16 if device == "xla" else torch.float16)
    weights = safetensors.torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()})
    return session.paused, weights, {name: tensor.item() for name, tensor in notes.items()}


def whole_and_cut(folder, device, **options):
    """What one session ends with, and what three do: they pause in the middle of an epoch, before and after its end."""
    whole = train(folder / "whole", device, **options)
    sessions = [train(folder / "cut", device, session_steps=steps, **options) for steps in (2, 2, None)]
    assert [paused for paused, *_ in (whole, *sessions)] == [False, True, True, False]
    assert sessions[1][1] != whole[1]
    return whole[1:], sessions[-1][1:]


def on_xla(folder):
    import torch_xla
    import torch_xla.debug.metrics as counters

    def reads():
        return (counters.metric_data("TransferFromDeviceTime") or [0])[0]

    @contextlib.contextmanager
    def watch(batch):
        sharded, before = "devices=[8]" in torch_xla._XLAC._get_xla_sharding_spec(batch["label"]), reads()
        yield
        steps.append({"rows": len(batch["label"]), "sharded": sharded, "reads": reads() - before})

    steps = []
    whole, cut = whole_and_cut(folder, "xla", watch=watch)
    assert whole == cut
    print(json.dumps({"steps": steps, "notes": whole[1]}))


if __name__ == "__main__":
    on_xla(Path(sys.argv[1]))
