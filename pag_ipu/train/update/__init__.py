"""The weight update: reducing gradients across replicas, and applying an optimiser's rule to each parameter."""
