"""Users' own files: samples and equations come in, and bands go out.

`formats` lists the arrays of a file, and `catalog` finds those that the user names. `layouts` and `axes` tell
which axis is which. `columns` reads samples from arrays, and `dataset` joins columns into (x, y).
"""

from picp_fast.io.dataset import FieldFiles

__all__ = ["FieldFiles"]
