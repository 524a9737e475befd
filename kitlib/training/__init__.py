"""From batches to a run folder: recipes, the clock, checkpoints, devices and prediction."""
