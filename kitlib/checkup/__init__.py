"""The doctor: where the time goes, how long a run will take, and what would make it faster."""
