"""What is predicted: targets, the loss, the metric, and the form of the answers."""
