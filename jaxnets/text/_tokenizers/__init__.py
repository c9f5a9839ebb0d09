"""From texts to ids: subwords for the networks, and n-grams for `bag`."""
