"""Where kitlib runs: your own machine, or Kaggle with its limits and its attached inputs."""
