"""Training on the device: the `Trainer`, optimisers and checkpoints."""
