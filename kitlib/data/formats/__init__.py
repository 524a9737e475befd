"""Files that hold many images each."""
