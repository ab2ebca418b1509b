"""Real data for the examples and benchmarks, none of which needs a download by default."""

from __future__ import annotations

import gzip
import sysconfig
from pathlib import Path

import keras
import numpy as np

Split = tuple[np.ndarray, np.ndarray]


def digits() -> tuple[Split, Split]:
    """scikit-learn's 1,797 handwritten digits of 8×8 pixels; every fifth one of a fixed shuffle is
    held out.
    """
    from sklearn.datasets import load_digits  # noqa: PLC0415

    bunch = load_digits()
    x, y = (bunch.images[..., None] / 16).astype("float32"), bunch.target.astype("int32")
    order = np.random.default_rng(0).permutation(len(x))
    held_out, rest = order[: len(x) // 5], order[len(x) // 5 :]
    return (x[rest], y[rest]), (x[held_out], y[held_out])


def _read_idx(folder: Path, name: str) -> np.ndarray:
    plain = folder / name
    raw = (
        plain.read_bytes()
        if plain.exists()
        else gzip.decompress((folder / f"{name}.gz").read_bytes())
    )
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)


def fashion_mnist(folder: str | None = None) -> tuple[Split, Split]:
    """Zalando's Fashion-MNIST, from a folder of its IDX files, or else downloaded by Keras."""
    if folder:
        names = ("images-idx3-ubyte", "labels-idx1-ubyte")
        splits = [
            [_read_idx(Path(folder), f"{split}-{name}") for name in names]
            for split in ("train", "t10k")
        ]
    else:
        splits = keras.datasets.fashion_mnist.load_data()
    train, test = (((x[..., None] / 255).astype("float32"), y.astype("int32")) for x, y in splits)
    return train, test


def standard_library() -> dict[str, str]:
    """The source of the running Python's standard library, without its tests, by relative path."""
    root, skipped = (
        Path(sysconfig.get_path("stdlib")),
        {"test", "tests", "idle_test", "site-packages", "encodings"},
    )
    paths = sorted(path.relative_to(root) for path in root.rglob("*.py"))
    return {
        p.as_posix(): (root / p).read_text("utf-8", "replace")
        for p in paths
        if skipped.isdisjoint(p.parts)
    }


def characters() -> tuple[np.ndarray, np.ndarray]:
    """The standard library as ASCII codes: the text to train on, and every tenth file held out."""
    files = list(standard_library().values())
    texts = (
        "".join(text for i, text in enumerate(files) if (i % 10 == 0) == held)
        for held in (False, True)
    )
    train, held_out = (
        np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype("int32") for text in texts
    )
    return train, held_out


def windows(text: np.ndarray, count: int, length: int, seed: int) -> Split:
    """Random passages, and the character that follows each of theirs."""
    rows = text[
        np.random.default_rng(seed).integers(len(text) - length, size=(count, 1))
        + np.arange(length + 1)
    ]
    return rows[:, :-1], rows[:, 1:]
