"""The one place that reaches into Keras.

Keras tells an optimizer nothing about the model, its loss, or when its weights are read. So
importing `hooks` wraps a few of Keras's methods. For a model without a tf_optim optimizer or
strategy, each only calls Keras's.
"""
