"""Mixed precision, a clock, and saving and resuming, round any training loop. It knows nothing of images.

Read session.py first: it is `kit.Session`. It stands on loop.py, which a recipe's fold uses too.
"""
