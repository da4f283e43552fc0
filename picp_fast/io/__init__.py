"""Users' own files: fields, physics and models come in, and bands go out."""

from picp_fast.io.fields import FieldFiles

__all__ = ["FieldFiles"]
