"""Models, sliding-window inference, ensembles, quality estimation, batch prediction and export."""
