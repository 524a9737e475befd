"""From a run's folds to a submission, and trying that out before training."""
