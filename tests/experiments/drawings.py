"""Digits as strokes in a unit square, and what MNIST's preparation makes of strokes."""

import itertools

import numpy as np


def arc(x, y, width, height, start, end):
    """Degrees run clockwise from the right, as y points down."""
    angles = np.radians(np.linspace(start, end, 14))
    return np.stack([x + width * np.cos(angles), y + height * np.sin(angles)], 1).tolist()


DIGITS = [
    [arc(0.5, 0.5, 0.22, 0.34, 270, -95)],
    [[[0.53, 0.15], [0.48, 0.85]]],
    [[*arc(0.5, 0.33, 0.2, 0.17, 190, 400), [0.28, 0.82], [0.76, 0.82]]],
    [[*arc(0.48, 0.32, 0.19, 0.16, 210, 450), *arc(0.48, 0.66, 0.22, 0.18, 270, 510)]],
    [[[0.36, 0.16], [0.27, 0.55], [0.75, 0.55]], [[0.64, 0.16], [0.6, 0.86]]],
    [
        [[0.37, 0.18], [0.34, 0.47], *arc(0.47, 0.64, 0.22, 0.19, 250, 510)],
        [[0.37, 0.18], [0.72, 0.17]],
    ],
    [[[0.62, 0.14], [0.45, 0.28], [0.34, 0.48], *arc(0.5, 0.67, 0.19, 0.17, 180, -170)]],
    [[[0.27, 0.2], [0.73, 0.2], [0.44, 0.85]]],
    [arc(0.5, 0.32, 0.16, 0.16, 90, 450), arc(0.5, 0.67, 0.2, 0.19, 270, -90)],
    [[*arc(0.49, 0.33, 0.18, 0.17, 0, -360), [0.6, 0.86]]],
]


def moved(strokes, scale, x, y):
    return [(np.array(stroke) * scale + [x, y]).tolist() for stroke in strokes]


def prepared(strokes, pen=2.5, fine=10):
    """Stamps a round pen on fine paper, cuts 28 pixels around the ink's mass, and averages."""
    points = np.concatenate(strokes)
    scale = fine * (20 - pen) / np.ptp(points, axis=0).max()
    paper, radius = np.zeros((60 * fine, 60 * fine), bool), pen * fine / 2
    offsets = np.argwhere(np.ones((4 * fine + 1,) * 2)) - 2 * fine
    disc = offsets[np.hypot(*offsets.T) <= radius]
    for stroke in strokes:
        corners = (np.array(stroke) - points.min(0)) * scale + 20 * fine
        for start, end in itertools.pairwise(corners):
            path = np.linspace(start, end, 2 + int(np.hypot(*(end - start)))).round().astype(int)
            x, y = (path[:, None] + disc).reshape(-1, 2).T
            paper[y, x] = True
    top, left = (np.argwhere(paper).mean(0) + 0.5 - 14.5 * fine).round().astype(int)
    return paper[top:, left:][: 28 * fine, : 28 * fine].reshape(28, fine, 28, fine).mean((1, 3))
