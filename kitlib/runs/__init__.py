"""The store of runs: their folders, finding and carrying them, the output's quota, and child processes."""
