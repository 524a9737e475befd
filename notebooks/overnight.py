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
# # A strong result overnight
#
# This notebook makes the decisions for you. It writes a first submission within minutes, tries a few ideas on one fold
# each, trains the best of them on all folds, and submits their blend.
#
# 1. **Add Input**: your competition or dataset, and the models `timm/tf-efficientnet` (variation `tf-efficientnet-b0`)
#    and `metaresearch/dinov2` (variation `small`). With no data attached it practises on a built-in sample of digits.
# 2. **Settings > Accelerator > GPU T4 x2**. The internet can stay off. Kaggle gives GPUs only to an account that is
#    verified by phone.
# 3. **Save Version > Save & Run All**.
#
# If the work does not fit into one session, it pauses with the best submission so far, and says how to go on.

# %%
import pandas as pd
from IPython.display import display

import kitlib as kit

# %% [markdown]
# ## Settings
#
# `budget_hours` is shared out among the experiments below, and decides how many epochs each gets. Two GPUs take one
# experiment each, and are then done in about half of it.

# %%
config = kit.Config(
    name="night",
    budget_hours=8,  # for all experiments together
    data=None,  # None takes the attached data; or a path such as "/kaggle/input/my-data"
    target=None,  # the column to predict; None works it out
    meta=None,  # columns such as ["age", "sex"] that the models see beside the image
    metric=None,  # the competition's score, such as "auc", "f1", "kappa" or "rmse"; None chooses one for the task
    model="tf_efficientnet_b0.aa_in1k",
    size=224,  # a multiple of 14, which DINOv2 needs
    batch_size=64,
    folds=5,
    hours=9,  # this session's limit; the work pauses before it
    device="auto",
)
config.cache_size = 2 * config.size  # enough for every experiment, so that each image is decoded once

# %% [markdown]
# The recipe that all experiments share. It can hold anything that a starter's recipe can, such as a `kit.Competition`.

# %%
# %%recipe
import kitlib as kit

augment = kit.Augment(scale=(0.6, 1.0), brightness=0.2)

# %% [markdown]
# Check what was understood of the data before you leave it for the night. Small data gets fewer hours: more epochs
# would only learn it by heart, and the quota is better kept.

# %%
data = kit.inspect(config)
hours = min(config.budget_hours, len(data) / 4000)
print(f"The experiments get {hours:.2g} hours in all.")

# %% [markdown]
# ## 1. A first submission
#
# A probe trains no network. DINOv2 describes each image once, and a linear model learns from those descriptions. On
# everyday photographs that is often hard to beat.

# %%
DINO = "vit_small_patch14_dinov2.lvd142m"
PROBE = dict(probe=True, model=DINO, budget_hours=None)


def is_over(table):
    """False if the session's time ran out first. The next session then goes on from there."""
    return not table["state"].isin(["paused", "waiting"]).any()


def finished(table):
    return table[table["state"] == "finished"]


probes = kit.sweep(config, [PROBE | dict(name="probe")])

# %% [markdown]
# A closer look costs four times as much, which is still little.

# %%
if is_over(probes):
    probes = kit.sweep(config, [PROBE | dict(name="probe"), PROBE | dict(name="probe-large", size=2 * config.size)])
display(probes)

# %% [markdown]
# ## 2. Try each idea on one fold
#
# An idea is a change of the settings, or a line for the recipe. Add your own, or delete some. Each gets a sixteenth of
# the hours, and at least one epoch. One that fails is shown in the table, and the others go on.

# %%
FLIP = "augment = kit.Augment(scale=(0.6, 1.0), brightness=0.2, hflip=0.5)"
PROBED = next(iter(finished(probes).query("experiment == 0")["folder"]), None)  # masks have no probe

ideas = [
    dict(name="plain"),
    dict(name="flip", recipe=FLIP),
    dict(name="strong", recipe="augment = kit.Augment.strong()"),
    dict(name="larger", size=config.size * 3 // 2),
    dict(name="dino", model=DINO, weights=PROBED),  # starts from the probe's last layer
]

# %%
ideas = [idea | dict(budget_hours=hours / 16) for idea in ideas]
screen = probes
if is_over(probes):
    screen = kit.sweep(config, [idea | dict(only_folds=[0]) for idea in ideas])
    display(screen)

# %% [markdown]
# ## 3. Train the winners on the other folds
#
# One fold is a noisy judge, so the best two go on, if the hours allow it.

# %%
WINNERS = 2


def fold_hours(folder):
    """How long each of a run's folds has taken."""
    return pd.read_csv(f"{folder}/history.csv").groupby("fold")["seconds"].sum() / 3600


final = screen
if is_over(screen):
    left = 0.9 * hours  # caching and predicting take the rest
    left -= sum(fold_hours(folder).sum() for folder in finished(probes)["folder"])
    left -= sum(fold_hours(folder)[0] for folder in finished(screen)["folder"])
    winners = []
    for idea in finished(screen).itertuples():
        needed = fold_hours(idea.folder)[0] * (config.folds - 1)
        if needed <= left and len(winners) < WINNERS:
            winners.append(ideas[idea.experiment])
            left -= needed
    final = kit.sweep(config, winners) if winners else screen.head(1)

# %% [markdown]
# ## 4. Blend
#
# Different models often score better together. If the blend does not beat the best run, that run is submitted alone.

# %%
members = [*finished(probes)["folder"], *finished(final)["folder"]]
if is_over(final) and members:
    blend = kit.blend(members)
    blend.write("submission.csv")

# %% [markdown]
# ## Results
#
# All experiments, the best first. For a code competition, attach this notebook's output to the inference notebook.

# %%
kit.compare()
