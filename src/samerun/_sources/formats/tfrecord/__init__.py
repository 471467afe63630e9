"""TFRecord, without TensorFlow: `framing` finds records, and `examples` their features."""
