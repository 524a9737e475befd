"""Fast loading: each image is decoded and shrunk once into a cache, and batches are made from that."""
