"""Public data sets: found on disk, or downloaded once into the user's cache."""

from jaxnets.datasets._digits import mnist
from jaxnets.datasets._topics import ag_news, db_pedia

__all__ = ["ag_news", "db_pedia", "mnist"]
