# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: -all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Train an image model on Kaggle's GPUs
#
# This notebook trains an image model, scores it and writes a submission. If training needs longer than Kaggle allows,
# it stops in time, and the next session goes on at the next batch.
#
# 1. **Add Input**: your competition or dataset, and the model `timm/tf-efficientnet` (variation `tf-efficientnet-b0`).
#    With no data attached it practises on a small built-in sample of digits.
# 2. **Settings > Accelerator > GPU T4 x2**. Both GPUs are used, and the internet can stay off. Kaggle gives GPUs only
#    to an account that is verified by phone.
# 3. **Save Version > Save & Run All**. You can close the browser; the last cell says what to do next.
#
# It also runs on your own computer, with or without a GPU.

# %%
from IPython.display import display

import kitlib as kit

# %% [markdown]
# ## Settings
#
# This is the only cell that you need to edit. For a better score, raise `size`, `epochs` and `folds`.
# Shift+Tab in its brackets, or `help(kit.Config)`, explains these settings and the others.

# %%
config = kit.Config(
    name="first",  # the same name, settings and recipe go on with the same run
    if_changed="new_run",  # a change after a finished run starts the next experiment: first-exp2, first-exp3, ...
    data=None,  # None takes the attached data; or a path such as "/kaggle/input/my-data"
    target=None,  # the column to predict; None works it out
    group=None,  # a column whose rows stay together in training or in validation; None finds a patient column
    meta=None,  # columns such as ["age", "sex"] that the model sees beside the image; the test table needs them too
    metric=None,  # the competition's score, such as "auc", "f1", "kappa" or "rmse"; None chooses one for the task
    model="tf_efficientnet_b0.aa_in1k",  # any timm model
    pretrained=True,  # start from what the model has learned on other images
    size=224,  # the model sees squares of this many pixels; larger is slower and often better
    batch_size=64,  # images in one step; lower it if the GPU runs out of memory
    epochs=10,  # passes over the training images
    lr=None,  # the learning rate: how far each step moves the model; None chooses it, or give one such as 5e-4
    folds=1,  # 1 holds back a fifth of the images for validation; 5 trains five models and averages them
    hours=9,  # this session's limit; training pauses before it
    device="auto",  # "cuda" insists on GPUs; "auto" takes the CPU if there are none
)

# %% [markdown]
# ## The recipe
#
# The augmentation, the model and the training loop, in plain PyTorch. It works as it stands, and any of it can be
# changed. The cell is saved with the run, so that later sessions use the same code. It must therefore import or define
# all that it uses, and its line `%%recipe` must stay. An edit counts once you have run the cell again.
#
# If it says ``Cell magic `%%recipe` not found``, run the cells above first.

# %%
# %%recipe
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


# %% [markdown]
# ## The data
#
# Check what was understood: the images, the column to predict and the kind of task. If something is wrong, set `data`
# or `target` above. If the data can be read in two ways, this cell asks which, with the line to add to the settings.

# %%
data = kit.inspect(config)

# %% [markdown]
# A model can look good by always naming the commonest class. If some bars are much shorter than others, try
# `balance="sampling"` in the settings.

# %%
kit.plots.balance(config)

# %% [markdown]
# Augmentation shows the model another version of each image in every epoch, so that it cannot learn them by heart. Each
# column is one image. If you could no longer tell its label, make `augment` milder. If a mirror image has the same
# label, as with most photographs, switch on the recipe's line with `hflip`. Leave it off for arrows, letters, or left
# and right hands. For many epochs on many images, try `augment = kit.Augment.strong()`, which adds that flip,
# rotation, colour, blur, noise, distortion and cutout.

# %%
kit.plots.samples(config)

# %% [markdown]
# ## Before you spend the quota
#
# The doctor times a few steps. It says how long the run will take, how many sessions it needs and what would make it
# faster.

# %%
checkup = kit.doctor(config)

# %% [markdown]
# ## Train
#
# Each image is shrunk once and kept in a cache; then the epochs begin. The run is saved every few minutes. If an
# earlier session's output is attached, it goes on from there.

# %%
run = kit.train(config)

# %% [markdown]
# ## Results
#
# Both losses should fall. If the validation loss rises while the training loss falls, the model is learning the
# training images by heart: augment more, or train for fewer epochs.

# %%
kit.plots.curves(run)

# %% [markdown]
# Which classes does the model mix up? Each row is a true class, and its F1 score is 1 when nothing goes wrong with it.

# %%
kit.plots.confusion(run)

# %% [markdown]
# These are the validation images that the model got most wrong. They often reveal wrong labels, or a kind of image that
# the training data lacks.

# %%
kit.plots.mistakes(run)

# %% [markdown]
# ## What next
#
# **Finished** comes with the score and, if the data has test images, a `submission.csv`. **Paused** comes with the
# clicks that start the next session.
#
# When it is finished, change a setting or the recipe and run the notebook again, on Kaggle with this version's output
# attached. That trains the next experiment, and this cell shows them all: their scores, what differs, and their curves.
# More `epochs` train the same run further.
#
# `submission.csv` always comes from your best run. Different models often score better together than any of them alone:
# to submit their blend, add a cell with `kit.blend().write("submission.csv")`.

# %%
runs = kit.compare(run.folder.parent)
if len(runs) > 1:
    display(runs)
    kit.plots.curves(runs)
run
