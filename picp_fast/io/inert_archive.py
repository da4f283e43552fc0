"""A copy of a torch.export archive from which no code can run.

`torch.export.load` trusts its file. In torch 2.11 to 2.13 it unpickles weights, constants and example inputs
without limits, passes shapes to `eval` and guards to `exec`, pastes names into generated source, calls any
function that it can reach from `torch`, and loads compiled libraries. So it never sees the user's file. It
gets a new archive, of raw tensors and of a graph in which every string has a form that is known to be inert.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree

_GRAPH = "models/model.json"
_CONFIGS = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
_MARKERS = "archive_format", "archive_version", ".data/version", "byteorder"
_STATE = {"parameter", "buffer", "tensor_constant"}
# torch's guards need the structure of the example inputs, and none of their values.
_INPUTS: Any = (torch.empty(0),), {}

# The form of each string, by its key. A string under any other key is a name.
_NAME = r"(?!__)\w*"
_PATH = r"(?!.*\b__)[\w.\- ]*"
_OPERATOR = (
    r"torch\.ops\.(aten|prims|picp_fast)\.(?!(from_file|save|__class__|__dict__)\.)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(wrap_with_set_grad_enabled|wrap_with_autocast|cond)"
    r"|_operator\.(getitem|eq|ne|le|ge|lt|gt|neg|pos|mul|add|sub|floordiv|truediv|mod|pow|and_|or_)"
    r"|torch\._?sym_(not|int|float|ite|max|min|sqrt)|math\.trunc"
)
_FORMS = {
    **dict.fromkeys(("target", "as_operator"), _OPERATOR),
    **dict.fromkeys(("fqn", "parameter_name", "buffer_name", "tensor_constant_name", "config"), _PATH),
    **dict.fromkeys(("as_string", "as_strings", "torch_version"), r"(?s).*"),  # only ever quoted
    **dict.fromkeys(("as_float", "as_floats"), "-?Infinity|NaN"),
    "path_name": r"(weight|tensor)_\d+",
}
# A formula is made of these words alone, so it has no attribute and no string of its own.
_ARITHMETIC = r"\d+(\.\d*)?(e[-+]?\d+)?|[-+*/%<>=!(), ]"
_WORDS = {
    "expr_str": r"Symbol\('\w+'|Float\('[-+.\de]+'|\b([A-Z]\w*|[a-z_]+=(True|False|\d+)|oo|true|false)\b",
    "guards_code": r"L(\['\w+'\]|\[\d+\])+\.(size|stride|storage_offset)\(\)(\[\d+\])?"
    r"|\b(and|or|not|min|max|abs|round|True|False)\b"
    r"|\b(math\.(floor|ceil|trunc|sqrt)|torch\._?sym_(float|max|min|sqrt))\b",
}


def inert_archive(records: Mapping[str, bytes], device: torch.device) -> io.BytesIO:
    """From an archive's records, with its tensors on `device`. A ValueError says why there is none."""
    if any(name.startswith("data/aotinductor/") for name in records):
        raise ValueError("it holds compiled code")
    torch.save(_INPUTS, example := io.BytesIO())
    kept: dict[str, bytes | str] = {name: records[name] for name in _MARKERS}
    kept |= dict(_tensors(records, device))
    kept |= {_GRAPH: _graph(records[_GRAPH], device), "data/sample_inputs/model.pt": example.getvalue()}
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
        for name, content in kept.items():
            archive.writestr(f"model/{name}", content)
    copy.seek(0)
    return copy


def _tensors(records: Mapping[str, bytes], device: torch.device) -> Iterator[tuple[str, bytes | str]]:
    for name in _CONFIGS:
        config = json.loads(records[name])
        for key, payload in config["config"].items():
            if payload["use_pickle"] is not False:
                raise ValueError(f"{key!r} is a pickle, and unpickling could run code")
            tensor = f"{name.rpartition('/')[0]}/{payload['path_name']}"
            yield tensor, records[tensor]
        yield name, json.dumps(_inert(config, "", device))


def _graph(text: bytes, device: torch.device) -> str:
    program = json.loads(text)
    module = program["graph_module"]
    del module["module_call_graph"][1:]  # the submodules' signatures
    # A structure names types, which torch imports. Only ours is let through.
    signature = module["module_call_graph"][0]["signature"]
    structures = {"in_spec": _structure(_INPUTS), "out_spec": _structure(torch.empty(0))}
    found = {key: signature.pop(key) for key in structures}
    match [spec for spec in module["signature"]["input_specs"] if not spec.keys() <= _STATE]:
        case [{"user_input": {"arg": {"as_tensor": _}}}] if found == structures:
            program = _inert(program, "", device)
            program["graph_module"]["module_call_graph"][0]["signature"] |= structures
            return json.dumps(program)
    raise ValueError("expected a model that takes one tensor and returns one")


def _structure(value: object) -> str:
    return _pytree.treespec_dumps(_pytree.tree_structure(value))


def _is_inert(text: str, key: str) -> bool:
    if key in _WORDS:
        return not re.sub(f"{_WORDS[key]}|{_ARITHMETIC}", "", text, flags=re.ASCII)
    return bool(re.fullmatch(_FORMS.get(key, _NAME), text, re.ASCII))


def _inert(value: Any, key: str, device: torch.device) -> Any:
    """A checked copy of some JSON, without its notes, and moved to `device`."""
    match value:
        case str() if not _is_inert(value, key):
            raise ValueError(f"its {key} {value[:200]!r} is not known to be harmless, and could run code")
        case list():
            return [_inert(item, key, device) for item in value]
        case {"type": "cpu" | "cuda", "index": _}:
            return {"type": device.type, "index": device.index}
        case dict() if key == "metadata" and "dtype" not in value:  # a tensor may have this name too
            return {}
        case dict():
            names = "config" if key == "config" else "name"
            return {_inert(name, names, device): _inert(item, name, device) for name, item in value.items()}
    return value
