"""Planning of a task that is initialized from a pretrained source model."""
