"""What every layer shares: errors, argument checks, files, printing, and the host. It imports no other part."""
