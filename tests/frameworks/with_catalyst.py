"""kit.Loader in Catalyst. This goes on from the last example of docs/own-loop.md."""
# ruff: noqa: F821

from catalyst import dl


class CatalystPairs(Pairs):
    sampler = batch_sampler = None  # Catalyst looks for these, as on a DataLoader


class Engine(dl.CPUEngine):  # or dl.GPUEngine
    def mean_reduce_ddp_metrics(self, metrics):  # Catalyst's own fails with a current accelerate
        return metrics


runner = dl.SupervisedRunner()
runner.train(
    model=model,
    criterion=torch.nn.CrossEntropyLoss(),
    optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3),
    loaders={"train": CatalystPairs(train), "valid": CatalystPairs(valid)},
    callbacks=[dl.AccuracyCallback(input_key="logits", target_key="targets")],
    num_epochs=4,
    engine=Engine(),
)
accuracy = runner.epoch_metrics["valid"]["accuracy01"]
