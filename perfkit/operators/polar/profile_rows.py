"""Reading polar's case from a launch in a profile."""

from perfkit.core.case import Case
from perfkit.operators.polar.case import Polar
from perfkit.profiles.cases import CapturedLaunch


def read_launch(launch: CapturedLaunch) -> tuple[Case, list[str]]:
    if len(launch.input_shapes) < 2:
        raise launch.missing_shapes("abs and angle")
    return Polar(launch.input_shapes[0], launch.input_shapes[1]), []
