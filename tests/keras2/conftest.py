import os

# TensorFlow Recommenders and TF-GNN take Keras from `tf.keras`.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
