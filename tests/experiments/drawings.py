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


def flagged_one(flag, angle, slant, foot):
    """A 1 as in much of Europe: up the flag, then down the stem, and perhaps a foot.

    The flag's length is a share of the stem's height. It leaves the stem at `angle` degrees, and
    the stem leans right by `slant` degrees.
    """
    height, (lean, turn) = 0.7, np.radians([slant, slant + angle])
    top = np.array([0.65, 0.15])
    base = top + height * np.array([-np.tan(lean), 1])
    tip = top + flag * height * np.array([-np.sin(turn), np.cos(turn)])
    serif = base + np.array([[-0.16, 0], [0.16, 0]])
    return [np.array([tip, top, base]).tolist(), *[serif.tolist()] * foot]


def seven(rise, slant, crossed):
    """Its bar rises to the right by `rise` degrees, and its stem leans right by `slant` degrees."""
    corner = np.array([0.73, 0.2])
    start = corner + 0.42 * np.array([-1, np.tan(np.radians(rise))])
    base = corner + 0.65 * np.array([-np.tan(np.radians(slant)), 1])
    crossbar = (corner + base) / 2 + np.array([[-0.16, 0], [0.16, 0]])
    return [np.array([start, corner, base]).tolist(), *[crossbar.tolist()] * crossed]


FLAGGED_ONES = [
    # A third have a foot, spread evenly over the flags, the angles and the slants.
    flagged_one([0.35, 0.5, 0.65][i], [25, 35, 45][j], [-3, 3, 10][k], foot=(i + j + k) % 3 == 0)
    for i, j, k in itertools.product(range(3), repeat=3)
]
SEVENS = list(itertools.starmap(seven, itertools.product([-8, 0, 10], [10, 18, 26], [False, True])))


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
