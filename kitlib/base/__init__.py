"""What every layer shares: errors, argument checks, files and printing. It imports no other part."""
