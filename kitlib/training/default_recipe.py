import kitlib as kit

augment = kit.Augment(scale=(0.6, 1.0), brightness=0.2)  # or an A.Compose
# augment = kit.Augment(scale=(0.6, 1.0), brightness=0.2, hflip=0.5)  # better, if a mirror image keeps its label


def build_model(config, task):
    return kit.backbone(config, outputs=task.outputs, meta=task.meta_features)  # or your own torch.nn.Module


def forward(model, batch):  # also used by validation and prediction
    return model(batch.images) if batch.meta is None else model(batch.images, batch.meta)


def fit(fold):
    config, task = fold.config, fold.task
    model = fold.place(kit.freeze(build_model(config, task), config.freeze))
    kit.adapt_batchnorm(model, fold.total_steps)  # matters only in a very short run
    optimizer = kit.adamw(model, lr=config.lr, weight_decay=config.weight_decay, boost=2)  # new layers learn faster
    schedule = kit.cosine(optimizer, fold.total_steps)
    ema = kit.EMA(model, config.ema) if config.ema else None
    fold.keep(model=model, optimizer=optimizer, schedule=schedule, ema=ema)  # saved from now on, restored on resume
    for _epoch in fold.epochs():
        model.train()
        for batch in fold.batches():  # on the device and normalised; pauses when time is nearly up
            batch = kit.mix(batch, task, mixup=config.mixup, cutmix=config.cutmix)
            with fold.autocast():
                loss = task.loss(forward(model, batch), batch.targets)
            fold.step(loss, optimizer, schedule, ema)
        fold.validate(ema.module if ema else model)
