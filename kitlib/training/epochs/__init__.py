"""What a fold does and remembers in each epoch, beside training."""
