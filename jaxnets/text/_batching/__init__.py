"""Groups tokenised texts of any lengths into batches of a few fixed shapes."""
