"""Training of folds, and model selection and channel comparison on their out-of-fold predictions."""
