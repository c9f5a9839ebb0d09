"""What a caller may say of a file."""

import dataclasses

from jaxnets.text._reading.columns import Columns


@dataclasses.dataclass(frozen=True)
class Reading:
    """Anything left unsaid is found out."""

    columns: Columns = dataclasses.field(default_factory=Columns)
    encoding: str | None = None
    header: int | None = None  # its line, or 0 for none
    lines: bool = False  # that it is plain lines, whatever it looks like
    multi_label: bool | None = False  # whether a text may have several labels
    whole_rows: bool = False  # that a program wrote it, so that a short row is a damaged one
