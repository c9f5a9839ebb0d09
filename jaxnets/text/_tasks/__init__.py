"""What a model of texts is asked for: one label, several labels, or a score.

A task owns all that differs among them: the form of the targets, the loss, the calibration, the
strata of a split, and the test scores. The models know only its methods.
"""

from jaxnets.text._tasks.base import Calibration, Task
from jaxnets.text._tasks.labels import Guesses, Labelling, OneLabel, SeveralLabels
from jaxnets.text._tasks.score import Score

__all__ = ["Calibration", "Guesses", "Labelling", "OneLabel", "Score", "SeveralLabels", "Task"]
