"""TensorFlow's mirrored strategies, made to work under Keras's `fit`, `evaluate` and `predict` with
any optimizer.
"""

from tf_optim.distribute.strategies import MirroredStrategy, MultiWorkerMirroredStrategy

__all__ = ["MirroredStrategy", "MultiWorkerMirroredStrategy"]
