"""Out-of-distribution checks, uncertainty and expected Dice."""
