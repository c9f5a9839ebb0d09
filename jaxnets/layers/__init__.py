"""The layers, one file to a family. `jaxnets` exports the public ones."""
