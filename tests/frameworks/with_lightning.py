"""kit.Loader in Lightning. This goes on from the last example of docs/own-loop.md."""
# ruff: noqa: F821

import lightning


class Classifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def on_train_start(self):
        loader = self.trainer.train_dataloader
        if self.current_epoch and not loader.state_dict()["position"]:  # resumed, but the loader was not
            loader.set_epoch(self.current_epoch)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch.images / 127.5 - 1), batch.targets)

    def validation_step(self, batch):
        right = self.model(batch.images / 127.5 - 1).argmax(1) == batch.targets
        self.log("accuracy", right.float().mean(), batch_size=len(batch.ids))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


trainer = lightning.Trainer(max_epochs=4, devices=1, logger=False)
trainer.fit(Classifier(model), train, valid)
accuracy = trainer.callback_metrics["accuracy"]
