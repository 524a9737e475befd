"""Fast loading: each image is decoded and shrunk once into a cache, and batches are made from that.

`kit.cached` is the base. It reads in this order: source, decode, pixels, cache, builder, cached.
`kit.prepare` adds masks, `preprocess` and data that is not photographs: bands, normalize, prepare.
`kit.Loader` makes batches from what that returns: order, augment, pipeline, loader.
"""
