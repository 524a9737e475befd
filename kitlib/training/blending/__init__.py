"""Weights and decisions fitted on the validation rows of several runs, and the submission that follows."""
