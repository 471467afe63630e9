"""Every name of torch that is private, or that only some of the supported releases have.

The rest of samerun reaches them through this package, and a test enforces that. Each feature checks
for its names when it starts, so a release that lacks one is refused then, and not in mid-run.
`samerun._compat.TORCH` holds the supported releases. No module here imports FSDP or torchelastic
before it needs them.

- `core`: tensors, modules and optimizers, and the check that every `Run` makes.
- `distributed`: stores, collectives and the checkpoint writer.
- `fsdp`: DTensor and FSDP2.
- `dynamo`: `torch.compile`.
- `elastic`: torchelastic's agent and rendezvous, for the launcher.
- `data_loader`: `DataLoader`, for the audit.
"""

from samerun._compat.torch.data_loader import watch_data_loaders as watch_data_loaders  # TRANSITION
