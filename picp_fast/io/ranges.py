"""Keys and ranges as users type them."""

import re
from collections.abc import Mapping

from picp_fast.io.axes import LETTERS

Cuts = Mapping[str, slice]


def parse_keys(text: str) -> list[tuple[str, Cuts]]:
    """`Vx,Vy[t=1:,x=::2]` is two keys, both cut along t and x."""
    found = re.fullmatch(r"(.*?)\[((?:\s*\w\s*=[^,\]]*,?)+)\]", text)
    keys, rest = found.groups() if found else (text, "")
    cuts = {}
    for axis, part in re.findall(r"(\w)\s*=([^,]*)", rest):
        if axis not in LETTERS[1:]:
            raise ValueError(f"cannot cut {text!r} along {axis}: expected t, c, x, y or z, or else --fields")
        cuts[axis] = parse_slice(part)
    return [(key.strip(), cuts) for key in keys.split(",")]


def parse_slice(text: str) -> slice:
    if re.fullmatch(r"\s*-?\d+\s*", text):
        return slice(int(text), int(text) + 1 or None)
    if not re.fullmatch(r"(-?\d+)?:(-?\d+)?(:([1-9]\d*)?)?", text.replace(" ", "")):
        raise ValueError(f"expected an index, or a range such as 0:800, 800: or ::2, got {text!r}")
    return slice(*(int(part) if part.strip() else None for part in text.split(":")))


def picked(part: slice, size: int, what: str) -> range:
    """Unlike a Python slice, a range that reaches past the end is an error: fields would go missing."""
    chosen = range(size)[part]
    if not chosen or chosen.step < 0 or any(abs(end or 0) > size for end in (part.start, part.stop)):
        text = ":".join("" if end is None else str(end) for end in (part.start, part.stop))
        raise ValueError(f"the range {text} does not lie within the {size} {what}")
    return chosen
