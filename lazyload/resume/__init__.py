"""A training state: modules, optimizers, other stateful objects, tensors and plain values."""
