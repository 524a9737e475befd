"""The store of runs: their folders and checkpoints, finding and carrying them, and the output's quota."""
