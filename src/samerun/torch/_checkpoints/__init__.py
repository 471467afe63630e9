"""The part of checkpoints that needs tensors or ranks. The rest is in `samerun._run_folder`.

- `save`: copying the state at a step boundary, and writing it in the background.
- `format`: the files that hold the tensors.
- `conditions`: what the bits depend on besides the state, which checkpoints record.
- `export`: a model's weights as one safetensors file.
"""
