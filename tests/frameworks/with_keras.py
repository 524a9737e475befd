"""kit.Loader in Keras 3. This goes on from the last example of docs/own-loop.md."""
# ruff: noqa: F821

import os

os.environ["KERAS_BACKEND"] = "torch"
os.environ["KERAS_TORCH_DEVICE"] = "cpu"  # or "cuda"; without it, Keras 3.16 does not import beside torch_xla 2.8
import keras


def endless(loader):
    while True:
        for images, targets in Pairs(loader):
            yield images.permute(0, 2, 3, 1), targets


layers = [keras.layers.Conv2D(16, 3, strides=2, activation="relu"), keras.layers.GlobalAveragePooling2D()]
network = keras.Sequential([*layers, keras.layers.Dense(len(data.schema.classes), activation="softmax")])
network.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy", metrics=["accuracy"])
network.fit(endless(train), steps_per_epoch=len(train), epochs=4, shuffle=False)
accuracy = network.evaluate(endless(valid), steps=len(valid))[1]
