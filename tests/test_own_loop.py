"""The loader and the session, added to a loop that kitlib does not own."""

import pytest
import torch

import kitlib as kit


def own_loop(cache, out, steps=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.3), torch.nn.Linear(3 * 16 * 16, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = kit.Loader(cache, 8, 16, kit.Augment(rotate=10), shuffle=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=3 * len(loader))
    seen = []
    with kit.Session(out, session_steps=steps) as session:
        session.keep(model=model, optimizer=optimizer, schedule=schedule)
        for _ in session.epochs(3):
            for batch in session.batches(loader):
                torch.nn.functional.cross_entropy(model(batch.images / 255), batch.targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                seen += batch.ids
    return session.paused, model.state_dict(), seen


@pytest.mark.parametrize("steps", [4, 6])
def test_a_users_loop_resumes_bit_for_bit(steps, digits, tmp_path):
    cache = kit.prepare(kit.read(digits), 20, tmp_path / "cache")
    _, whole, order = own_loop(cache, tmp_path / "whole")
    paused, seen, sessions = True, [], 0
    while paused:
        paused, weights, more = own_loop(cache, tmp_path / "cut", steps)
        seen, sessions = seen + more, sessions + 1
    assert (seen, sessions) == (order, 18 // steps + 1)
    torch.testing.assert_close(weights, whole, atol=0, rtol=0)
    _, again, nothing = own_loop(cache, tmp_path / "cut")
    assert not nothing
    torch.testing.assert_close(again, whole, atol=0, rtol=0)
