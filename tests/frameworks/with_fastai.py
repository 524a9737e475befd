"""kit.Loader in fastai. This goes on from the last example of docs/own-loop.md."""
# ruff: noqa: F821

from fastai.vision.all import CrossEntropyLossFlat, DataLoaders, Learner
from fastai.vision.all import accuracy as share_right

learner = Learner(DataLoaders(Pairs(train), Pairs(valid)), model, CrossEntropyLossFlat(), metrics=share_right)
learner.fit_one_cycle(4, 1e-2)
accuracy = learner.recorder.values[-1][-1]
