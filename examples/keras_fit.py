"""Trains a Keras 3 classifier with `model.fit`, which calls `jax.jit` itself.

There is no function to wrap, so the one change is `fusion.enable()`. With no change at all,
`gemm-fusion run` does the same for any script.

    python -m examples.keras_fit
"""

import contextlib
import os
from collections.abc import Sequence

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads this as it is imported.

import keras
import numpy as np

import fusion
from examples import options

FEATURES, CLASSES = 32, 4


def create(width: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((FEATURES,)),
            keras.layers.Dense(width, activation="gelu"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(CLASSES),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-2), loss)
    return model


def train(
    setting: contextlib.AbstractContextManager, epochs: int, width: int, batch: int
) -> list[float]:
    """The loss of each epoch. A point's class is the largest of its first few features."""
    with setting:
        points = np.random.default_rng(0).normal(size=(2 * batch, FEATURES)).astype(np.float32)
        labels = points[:, :CLASSES].argmax(axis=1)
        history = create(width).fit(points, labels, batch, epochs, verbose=0, shuffle=False)
    return history.history["loss"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser(__doc__, has_strict=False)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, default=32)
    given = parser.parse_args(argv)
    sizes = given.epochs, given.width, given.batch
    fused = train(fusion.enable(backend=given.backend, interpret=given.interpret), *sizes)
    print("epoch    fused   unfused")
    for epoch, losses in enumerate(zip(fused, train(fusion.disable(), *sizes), strict=True)):
        print("{:4} {:9.5f} {:9.5f}".format(epoch, *losses))


if __name__ == "__main__":
    main()
