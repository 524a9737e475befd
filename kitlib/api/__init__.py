"""What users call. Only this layer asks where it is running."""
