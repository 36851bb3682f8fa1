"""Reading models that nnU-Net v2 trained. They become ordinary models, which the one prediction path runs."""
