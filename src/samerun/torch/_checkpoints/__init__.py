"""The part of checkpoints that needs tensors or ranks. The rest is in `samerun._run_folder`.

- `save`: copying the state at a step boundary, and writing it in the background.
- `format`: the files that hold the tensors.
- `frozen`: which tensors go into files that checkpoints share.
- `mirroring`: waiting for the run's mirror on all ranks.
- `conditions`: the hardware, versions and flags that affect numerics, which checkpoints record.
- `export`: a module's weights as one safetensors file.
"""
