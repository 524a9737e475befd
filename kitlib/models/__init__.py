"""Backbones, their weights, and the methods that train them."""
