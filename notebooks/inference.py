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
# The defaults suit most competitions. `runs=None` takes your best finished run for the sample's target, or the saved
# blend if that scores better. It looks in `runs/` on your computer, and on Kaggle in the attached versions.

# %%
settings = dict(
    runs=None,  # None, as above; or names: ["a", "b"], or weights: {"a": 0.7, "b": 0.3}
    hours=9,  # the competition's time limit for a notebook
    data=None,  # None takes the test images beside the training data; or a path
    sample=None,  # None takes the sample submission beside them; or a path
    weights="best",  # those that each run's score came from, or "last"
    tta=None,  # None does as the run did; 2 averages each image and its mirror image, 8 is every flip and turn
    device="auto",  # every GPU that is switched on
)

# %% [markdown]
# ## Predict
#
# The first line says whose submission this is. Every fold predicts each image, and the predictions are averaged.
#
# When Kaggle scores this notebook, it puts in a hidden test set, which can be far larger. If not every model fits into
# `hours`, the least useful ones are dropped, and every row is still written in time. Where there are no test images
# until then, the saved version writes the sample submission, so that it can be submitted.
#
# A run's saved recipe builds its model. That is code, so attach only runs that you trust.

# %%
submission = kit.predict(out="submission.csv", **settings)

# %% [markdown]
# `submission.csv` has the columns and the rows of the sample submission, in the same order.

# %%
submission.head()
