from samerun._compat.torch.core import is_compiled as is_compiled  # TRANSITION
