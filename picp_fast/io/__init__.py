"""Users' own files: samples and equations come in, and bands go out.

`formats` lists the arrays of a file, and `catalog` finds those that the user names. `layouts` and `axes` tell
which axis is which. `columns` reads samples from arrays, and `dataset` joins columns into (x, y).
`meshes` is the data set for meshes, and `writers` stores bands.
"""

from picp_fast.io.dataset import FieldFiles
from picp_fast.io.meshes import MeshFiles, write_mesh

__all__ = ["FieldFiles", "MeshFiles", "write_mesh"]
