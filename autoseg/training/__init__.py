"""The trainer and its parts: patch sampling, augmentation, losses, optimizers and checkpoints."""
