"""A search along a line for a step that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_ENOUGH_DECREASE, _ENOUGH_FLATTENING = 1e-4, 0.9


class Point(NamedTuple):
    """The loss at a distance along the line, and its slope there."""

    distance: float
    loss: float
    slope: float
    gradient: Any


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, distance: float, resolution: float, budget: int
) -> tuple[Point, int]:
    """A good point, or else the lowest one found, and how many probes it took.

    `low` is the best point so far. Once there is a `high`, a good point lies between the two.
    """
    low, high, probes = start, None, 0
    while probes < budget:
        point, probes = probe(distance), probes + 1
        decreased = point.loss <= start.loss + _ENOUGH_DECREASE * distance * start.slope and point.loss <= low.loss
        if not (decreased and math.isfinite(point.loss + point.slope)):
            high = point
        elif abs(point.slope) <= -_ENOUGH_FLATTENING * start.slope:
            return point, probes
        else:
            if point.slope * (point.distance - low.distance) >= 0:
                high = low
            before, low = low, point
        if high is None:
            distance = _cubic_minimum(before, low, 2 * distance, 10 * distance)
            continue
        near, far = sorted((low.distance, high.distance))
        if far - near <= resolution:
            break
        distance = _cubic_minimum(low, high, near + (far - near) / 10, far - (far - near) / 10)
    return low, probes


def _cubic_minimum(a: Point, b: Point, least: float, most: float) -> float:
    """Where the cubic through two points is lowest, kept within bounds; their middle if it has no minimum."""
    width = b.distance - a.distance
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    discriminant = bend * bend - a.slope * b.slope
    if 0 <= discriminant < math.inf:
        root = math.copysign(math.sqrt(discriminant), width)
        if divisor := b.slope - a.slope + 2 * root:
            return min(max(b.distance - width * (b.slope + root - bend) / divisor, least), most)
    return (least + most) / 2
