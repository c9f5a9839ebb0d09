"""The page on which to draw digits for a run of `experiments.mnist`."""
