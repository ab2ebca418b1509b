"""Helpers that several layers share: devices, TensorFlow's scopes, learning rates and schemas."""
