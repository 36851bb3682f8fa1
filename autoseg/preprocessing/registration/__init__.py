"""Registration of channels to the reference channel, with Elastix."""
