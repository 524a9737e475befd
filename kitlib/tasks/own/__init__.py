"""A recipe's own task: the class that it builds on, what it may define, and how the loop calls it."""
