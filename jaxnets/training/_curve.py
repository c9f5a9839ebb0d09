"""Draws the loss curve as SVG, for a run's folder and for a notebook."""

import math
from collections.abc import Mapping, Sequence

WIDTH, HEIGHT = 640, 360
LEFT, RIGHT, TOP, BOTTOM = 60, 610, 40, 310


def _ticks(values: Sequence[float], finest: float) -> list[float]:
    """Round numbers that span 0 and all the values."""
    low, high = min([0, *values]), max([0, *values])
    rough = max((high - low) / 5, finest)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * i for i in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def loss_curve(history: Sequence[Mapping[str, float]], last_step: int = 1) -> str:
    """Draws the losses as SVG. The axis reaches `last_step`, so that a live plot stands still."""
    steps = _ticks([last_step, *(record["step"] for record in history)], 1)
    losses = _ticks([record["loss"] for record in history] or [1], 1e-9)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / steps[-1], 1)

    def y(loss: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (loss - losses[0]) / (losses[-1] - losses[0]), 1)

    points = [f"{x(record['step'])},{y(record['loss'])}" for record in history]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<text x="{WIDTH / 2}" y="24" font-size="15">Training loss</text>',
        f'<text x="{WIDTH / 2}" y="{HEIGHT - 10}">step</text>',
        *(f'<text x="{x(step)}" y="{BOTTOM + 18}">{step:,.0f}</text>' for step in steps),
        *(
            f'<path d="M{LEFT} {y(loss)}H{RIGHT}" stroke="#ddd"/>'
            f'<text x="{LEFT - 8}" y="{y(loss) + 4}" text-anchor="end">{loss:.3g}</text>'
            for loss in losses
        ),
        # The first point is repeated so that a run of one step still shows a dot.
        f'<polyline points="{" ".join(points[:1] + points)}" fill="none" stroke="#2563eb" '
        'stroke-width="2" stroke-linecap="round" stroke-linejoin="round"/>',
        "</svg>",
    ]
    return "\n".join(parts)
