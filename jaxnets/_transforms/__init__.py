"""Functions that change a model together with its parameters and state."""
