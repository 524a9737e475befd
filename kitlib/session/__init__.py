"""The core: a clock, checkpoints, devices, the AMP step, and batches that can be sought. It knows no images."""
