"""What tells data, weights and settings apart, in the same way in every process."""

import hashlib
import re

import torch
from torch import Tensor


def fingerprint(tensor: Tensor) -> str:
    """Shape, dtype and a hash of the values, whatever the strides and the device."""
    digest = hashlib.sha256(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')} #{digest.hexdigest()[:16]}"


def sample_hashes(fields: Tensor) -> Tensor:
    """64 bits for each field of a batch, from its values in float32."""
    rows = fields.detach().to("cpu", torch.float32).contiguous().flatten(1).numpy()
    digests = (hashlib.sha256(row.data).digest()[:8] for row in rows)
    return torch.tensor([int.from_bytes(digest, "little", signed=True) for digest in digests])


def without_addresses(description: str) -> str:
    """The repr of a function or of a plain object holds an address, which changes with the process."""
    return re.sub(" at 0x[0-9a-fA-F]+", "", description)
