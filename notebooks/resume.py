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
# # Go on with a paused run
#
# This notebook needs no edit. It finds the run, takes its settings and its recipe, and goes on at the next batch.
#
# 1. **Add Input > Your Work**: the notebook whose last version paused. From the second time on, that is this notebook.
#    If Kaggle does not offer a notebook as its own input, make a copy with **Copy & Edit** and let the two take turns:
#    each has the other attached, and you save the one that did not run last.
# 2. **Add Input**: the same data as before. The pretrained weights are no longer needed.
# 3. **Settings > Accelerator**: GPU or TPU. It need not be the one that the run began on.
# 4. **Save Version > Save & Run All**.

# %%
import kitlib as kit

# %%
settings = dict(
    # Only what should change in this session goes here, such as: hours=12, epochs=20
)

# %% [markdown]
# ## Where the run stands
#
# If several runs are attached, they are listed. Then put the name of one in the brackets: `kit.find_run("first")`.

# %%
run = kit.find_run()
print(run.summary().splitlines()[0])

# %%
kit.plots.curves(run)

# %% [markdown]
# ## Train
#
# The run is first copied into this session's output, so the session after this one needs only this one. It
# trains with its saved recipe, which is shown unless it is the default one. A recipe is code, so resume only runs that
# you trust.

# %%
run = kit.resume(run, **settings)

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

# %%
run
