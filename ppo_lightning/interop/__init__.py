"""TorchRL's modules, in and out."""
