"""Reading and writing images and labels, and discovering datasets."""
