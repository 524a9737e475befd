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
# # Make a submission
#
# This notebook predicts the test images with runs that you have trained. It works with the internet off, as code
# competitions require.
#
# 1. **Add Input > Your Work**: the notebook that finished the run, or that made the blend.
# 2. **Add Input**: the competition.
# 3. **Save Version > Save & Run All**, then **Submit** on the saved version's Output tab.

# %%
import kitlib as kit

# %% [markdown]
# ## Settings
#
# The defaults suit most competitions. With `runs=None` it applies the saved blend, unless a run has trained since.
# Without one it averages all runs: on your computer those in `runs/`, and on Kaggle those that the attached versions
# worked on. An earlier experiment that a version only carried forward is used if you name it.

# %%
settings = dict(
    runs=None,  # None, as above; or names: ["a", "b"], or weights: {"a": 0.7, "b": 0.3}
    data=None,  # None takes the test images beside the training data; or a path
    sample=None,  # None takes the sample submission beside them; or a path
    weights="best",  # each fold's best epoch, or "last"
    tta=None,  # None does as the run did; 2 averages each image and its mirror image, 8 is every flip and turn
    device="auto",  # the accelerator that is switched on
)

# %% [markdown]
# ## Predict
#
# Every fold of every run predicts each image, and the predictions are averaged. A blend that `kit.blend` has saved
# brings its weights and thresholds. Images are read as they are needed, so the hidden test set that Kaggle puts in when
# it scores can be large. Each run's saved recipe builds its model. That is code, so attach only runs that you trust.

# %%
submission = kit.predict(out="submission.csv", **settings)

# %% [markdown]
# `submission.csv` has the columns and the rows of the sample submission, in the same order.

# %%
submission.head()
