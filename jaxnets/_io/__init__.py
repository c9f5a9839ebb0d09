"""Reading, writing and downloading files, for texts, numbers and models alike."""

import os

PathLike = str | os.PathLike[str]
