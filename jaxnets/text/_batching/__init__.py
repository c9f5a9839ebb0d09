"""From tokenised texts of any lengths to batches of a few fixed shapes."""
