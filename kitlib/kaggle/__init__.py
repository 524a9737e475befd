"""The commands for Kaggle: bundling notebooks, rehearsing them here, and relaying their sessions."""
