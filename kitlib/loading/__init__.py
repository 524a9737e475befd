"""Fast loading: each image is decoded and shrunk once into a cache, and batches are made from that.

Read in this order. `kit.cached`: source, decode, pixels, cache, builder, cached.
On top of it, `kit.prepare`: bands, prepare. Then `kit.Loader`: augment, loader.
Only where needed: dicom, fingerprint for a user's function, and scanning and views for the data reader.
"""
