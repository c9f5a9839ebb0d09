from xml.etree import ElementTree

import numpy as np
import pytest

from jaxnets.training._curve import loss_curve


@pytest.mark.parametrize("last_step", [1, 8])
@pytest.mark.parametrize(
    "records",
    [
        [(1, 1.4)],
        [(10, 1.3), (500, 0.7), (1407, 0.6)],
        [(1, 3000.0), (2, 0.0)],
        [(1, 0.9), (2, -1.7)],  # a log-likelihood may well be negative
        [(1, -30.0), (2, -45.0)],
    ],
)
def test_the_points_read_off_the_axes_are_the_history(records, last_step):
    history = [{"step": s, "loss": v} for s, v in records]
    svg = ElementTree.fromstring(loss_curve(history, last_step))
    texts = [text for text in svg.findall("{*}text") if text.text[-1].isdigit()]
    xs = [(float(t.get("x")), float(t.text.replace(",", ""))) for t in texts if len(t.attrib) == 2]
    heights = [float(line.get("d").split()[1].split("H")[0]) for line in svg.findall("{*}path")]
    losses = [float(t.text) for t in texts if t.get("text-anchor") == "end"]
    points = [point.split(",") for point in svg.find("{*}polyline").get("points").split()]
    x, y = np.array(points[1:], float).T
    assert xs[-1][1] >= last_step
    assert heights == sorted(heights, reverse=True)
    read = np.interp(x, *zip(*xs, strict=True)), np.interp(y, heights[::-1], losses[::-1])
    np.testing.assert_allclose(np.transpose(read), records, rtol=0.02)
