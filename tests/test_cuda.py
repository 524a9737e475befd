import pytest
import safetensors.torch
import torch
from runs import RANDOM_MODEL, plain, results, settings

import kitlib as kit

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ONE = {"device": "cuda", "processes": 1}


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("processes", [1, 2])
def test_deterministic_runs_resume_bit_for_bit(precision, processes, digits, tmp_path):
    if torch.cuda.device_count() < processes:
        pytest.skip("needs two GPUs")
    torch.ones(1, device="cuda")  # as a notebook's earlier cell would
    changes = {"device": "cuda", "processes": processes, "precision": precision, "deterministic": True, "ema": 0.9}
    whole = kit.train(settings(digits, tmp_path / "whole", RANDOM_MODEL, **changes))
    while (
        cut := kit.train(settings(digits, tmp_path / "cut", RANDOM_MODEL, session_steps=4, **changes))
    ).state == "paused":
        pass
    assert results(cut.folder) == results(whole.folder)


def test_a_run_moves_to_the_gpu_and_back(digits, tmp_path):
    whole = kit.train(settings(digits, tmp_path / "whole", plain()))
    kit.train(settings(digits, tmp_path / "moved", plain(), session_steps=2))
    kit.resume(tmp_path / "moved", precision="fp32", session_steps=2, **ONE)
    moved = kit.resume(tmp_path / "moved", device="cpu")
    weights = [safetensors.torch.load_file(run.folder / "fold0" / "last.safetensors") for run in (whole, moved)]
    torch.testing.assert_close(*weights, atol=5e-3, rtol=0)


def test_no_step_waits_for_the_gpu(digits, tmp_path):
    text = plain("torch.cuda.set_sync_debug_mode('error')").replace(
        "fold.step(loss, optimizer)", "fold.step(loss, optimizer)\n            torch.cuda.set_sync_debug_mode(0)"
    )
    text = text.replace("torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)", "kit.adamw(model, 1e-3)")
    try:
        assert kit.train(settings(digits, tmp_path / "run", text, precision="fp16", **ONE)).state == "finished"
    finally:
        torch.cuda.set_sync_debug_mode(0)


def test_a_compiled_model_keeps_plain_weight_names(digits, tmp_path):
    run = kit.train(settings(digits, tmp_path / "run", plain(), compile=True, **ONE))
    assert "0.weight" in safetensors.torch.load_file(run.folder / "fold0" / "best.safetensors")


def test_real_out_of_memory_gives_the_settings_to_use(digits, tmp_path):
    with pytest.raises(kit.UserError, match="batch_size=4 and accumulate=2"):
        kit.train(settings(digits, tmp_path / "run", plain("torch.empty(2**42, device='cuda')"), **ONE))


def test_running_a_cell_again_holds_no_more_memory(digits, tmp_path):
    held = []
    for number in range(3):
        kit.train(settings(digits, tmp_path / str(number), **ONE))
        held.append(torch.cuda.memory_allocated())
    assert held[2] <= held[1]
