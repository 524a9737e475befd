"""From a file's bytes to upright pixels of a wanted size."""
