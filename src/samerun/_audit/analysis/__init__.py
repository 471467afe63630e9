"""From the traces of three launches to findings. Nothing here does I/O."""
