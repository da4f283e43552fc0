"""What tells data, weights and settings apart, in the same way in every process."""

import hashlib
import re

import numpy as np
import torch
from torch import Tensor, nn

from picp_fast._utils.files import tensors_of


def bytes_of(tensor: Tensor) -> np.ndarray:
    """Its values in order, whatever the strides and the device."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy()


def fingerprint(tensor: Tensor) -> str:
    """Shape, dtype and a hash of the values."""
    digest = hashlib.sha256(bytes_of(tensor).data)
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')} #{digest.hexdigest()[:16]}"


def weights_hash(model: object, dtype: torch.dtype | None = None) -> str | None:
    """Of a module's parameters and buffers. Not of their names, which wrappers change.

    Those in float64 are first converted to `dtype`, if one is given.
    """
    if not isinstance(model, nn.Module):
        return None
    tensors = (t.to(dtype) if t.dtype == torch.float64 else t for t in tensors_of(model).values())
    return hashlib.sha256(" ".join(map(fingerprint, tensors)).encode()).hexdigest()[:32]


def sample_hashes(batch: Tensor) -> Tensor:
    """64 bits for each sample, from its values in float32. Surrogates' files hold these."""
    rows = batch.detach().cpu().float().contiguous().flatten(1).numpy()
    digests = (hashlib.sha256(row.data).digest()[:8] for row in rows)
    return torch.tensor([int.from_bytes(digest, "little", signed=True) for digest in digests])


def without_addresses(description: str) -> str:
    """The repr of a function or of a plain object holds an address, which changes with the process."""
    return re.sub(" at 0x[0-9a-fA-F]+", "", description)
