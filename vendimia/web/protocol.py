"""The Open Inference Protocol's REST messages, with Triton's extension for binary tensors. Pure functions."""

import base64
import json
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from vendimia.config.params import explain
from vendimia.images.decode import Unreadable
from vendimia.serving.batching import Picture

HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_VALUES = 1000  # in a request's JSON
INPUT, OUTPUTS = "image", {"label": "BYTES", "confidence": "FP32", "status": "BYTES", "reason": "BYTES"}


class BadRequest(Exception):
    pass


class _Input(BaseModel):
    name: Literal["image"]
    datatype: Literal["BYTES"]
    shape: list[int] = Field(min_length=1, max_length=2)
    data: list[str] | list[list[str]] | None = None


class _Output(BaseModel):
    name: Literal["label", "confidence", "status", "reason"]
    parameters: dict[str, Any] = {}


class Inference(BaseModel):
    id: str | None = None
    parameters: dict[str, Any] = {}
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    outputs: list[_Output] | None = None


def metadata(name: str, version: str, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [version],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": INPUT, "datatype": "BYTES", "shape": [-1]}],
        "outputs": [{"name": key, "datatype": kind, "shape": [-1]} for key, kind in OUTPUTS.items()],
        "classes": list(classes),
    }


def read_request(body: bytes, header_length: str | None) -> tuple[Inference, int, Iterator[Picture]]:
    """The request, how many pictures it claims to have, and those."""
    if header_length is not None and not header_length.isdecimal():
        raise BadRequest(f"{HEADER_LENGTH} is not a number.")
    split = len(body) if header_length is None else int(header_length[:12])
    if body.count(b",", 0, split) > MAX_VALUES:  # before parsing, which would take hundreds of times the body's size
        raise BadRequest(f"Send one input '{INPUT}' of BYTES, with each picture's file, and no tensor of numbers.")
    try:
        request = Inference.model_validate_json(body[:split])
    except ValidationError as error:
        raise BadRequest(f"Send one input '{INPUT}' of BYTES. {explain(error)[:200]}") from None
    tensor = request.inputs[0]
    texts = [text for each in tensor.data or () for text in ([each] if isinstance(each, str) else each)]
    return (
        request,
        math.prod(tensor.shape),
        _from_binary(body, split) if tensor.data is None else map(from_text, texts),
    )


def from_text(text: str) -> Picture:
    """A file in base64, as any client writes that: bare or as a data URL, in either alphabet, padded or not."""
    digits = "".join(re.sub(r"(?i)^\s*data:[^,]{0,200};base64,", "", text, count=1).split())
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError:
        return Unreadable("not a file in base64; paths and URLs are never opened")


def _from_binary(body: bytes, at: int) -> Iterator[Picture]:
    """Each element has its length before it, in four bytes."""
    while at < len(body):
        start = at + 4
        if (at := start + int.from_bytes(body[at:start], "little")) > len(body):
            raise BadRequest("The binary tensor is cut short.")
        yield body[start:at]


def write_response(
    request: Inference, name: str, version: str, rows: Sequence[dict[str, Any]]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    all_binary, outputs, tail = request.parameters.get("binary_data_output", False), [], b""
    wanted: dict[str, dict[str, Any]] = {each.name: each.parameters for each in request.outputs or ()} or {
        key: {} for key in OUTPUTS
    }
    for key, parameters in wanted.items():
        values = [row[key] for row in rows]
        output: dict[str, Any] = {"name": key, "datatype": OUTPUTS[key], "shape": [len(rows)]}
        if parameters.get("binary_data", all_binary):
            texts = (struct.pack("<I", len(text := value.encode())) + text for value in values)
            data = struct.pack(f"<{len(values)}f", *values) if OUTPUTS[key] == "FP32" else b"".join(texts)
            output["parameters"], tail = {"binary_data_size": len(data)}, tail + data
        else:
            output["data"] = values
        outputs.append(output)
    message = {"model_name": name, "model_version": version, "id": request.id or "", "outputs": outputs}
    return (head := json.dumps(message).encode()) + tail, len(head) if tail else None
