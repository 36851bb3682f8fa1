"""Dataset fingerprinting, cross-validation splits and experiment planning."""
