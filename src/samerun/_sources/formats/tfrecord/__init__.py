"""TFRecord, without TensorFlow.

`framing` and `checksums` find and check the records. `examples` finds their features, with `wire`
or, for unusual records, protobuf (`messages`). `columns` or `saved` builds the arrays.
"""
