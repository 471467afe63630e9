"""Every name of torch that is private, or that only some of the supported releases have.

The rest of samerun reaches them through this package, and a test enforces that. Each feature checks
for its names when it starts, so a release that lacks one is refused then, and not in mid-run.
`samerun._compat.TORCH` holds the supported releases. No module here imports FSDP or torchelastic
before it needs them.

- `core`: tensors, modules, optimizers and `torch.compile`.
- `distributed`: stores, collectives, the checkpoint writer, DTensor and FSDP2.
- `loading`: what `torch.load` and `load_state_dict` do, for thousands of tensors.
- `tracing`: watching operators, and tensors without storage, for the memory planner.
- `elastic`: torchelastic's agent and rendezvous, for the launcher.
- `data_loader`: `DataLoader`, for the audit.
"""
