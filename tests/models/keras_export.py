"""Exports a channels-last Keras network with seeded weights. It runs in TensorFlow's own environment."""

import sys

import keras
import numpy as np
import tensorflow as tf
import tf2onnx

keras.utils.set_random_seed(0)
model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)

# Real statistics for the batch norms, without which the activations vanish.
for layer in model.layers:
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.momentum = 0.0
        layer.gamma.assign(np.random.uniform(0.3, 0.7, layer.gamma.shape))
        layer.beta.assign(np.random.normal(0.0, 0.3, layer.beta.shape))
model(np.random.standard_normal((4, 224, 224, 3)).astype(np.float32), training=True)

signature = [tf.TensorSpec((None, 224, 224, 3), tf.float32, name="image")]
forward = tf.function(lambda image: model(image, training=False))
tf2onnx.convert.from_function(forward, input_signature=signature, opset=17, output_path=sys.argv[1])
