"""Trains on the digits 0-4, then fine-tunes on 5-9 with layer decay, a faster head and warm-up."""

from __future__ import annotations

import keras
import real_data
from train_cnn import compile_classifier, lenet

import tf_optim

EPOCHS, BATCH = 10, 32


def main() -> None:
    keras.utils.set_random_seed(0)
    (x, y), (test_x, test_y) = real_data.digits()
    pretrained = lenet(x.shape[1:], 5)
    compile_classifier(
        pretrained, tf_optim.create_optimizer(pretrained, "adamw", lr=3e-3, weight_decay=0.05)
    )
    pretrained.fit(x[y < 5], y[y < 5], BATCH, EPOCHS, verbose=0)
    print(
        "Accuracy on 0-4: "
        f"{pretrained.evaluate(test_x[test_y < 5], test_y[test_y < 5], verbose=0)[1]:.2%}"
    )

    x, y, held_out = x[y >= 5], y[y >= 5] - 5, (test_x[test_y >= 5], test_y[test_y >= 5] - 5)
    model = keras.Sequential(
        [keras.Input(x.shape[1:]), *pretrained.layers[:-1], keras.layers.Dense(5, name="head")]
    )
    schedule = tf_optim.schedules.create_schedule(
        "cosine_decay",
        2e-3,
        steps_per_epoch=-(-len(x) // BATCH),
        num_epochs=EPOCHS,
        warmup_epochs=1,
        warmup_factor=0.1,
    )
    head = {"name": "head", "params": "head/*", "lr_scale": 10}
    optimizer = tf_optim.create_optimizer(
        model, "adamw", lr=schedule, weight_decay=0.05, layer_decay=0.7, groups=[head]
    )
    optimizer.summary()
    compile_classifier(model, optimizer)
    model.fit(x, y, BATCH, EPOCHS, verbose=2)
    print(f"Held-out accuracy on 5-9: {model.evaluate(*held_out, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
