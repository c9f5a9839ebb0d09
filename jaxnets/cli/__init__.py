"""The `jaxnets` command, and the parts from which a training script is made."""

from jaxnets.cli._commands import main
from jaxnets.cli._results import report
from jaxnets.cli._shell import command
from jaxnets.cli._training import fit_options, training_parser

__all__ = ["command", "fit_options", "main", "report", "training_parser"]
