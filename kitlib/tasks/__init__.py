"""Tasks: the loss, the score and the answers for each kind of label."""
