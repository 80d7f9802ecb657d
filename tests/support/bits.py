"""Results in a form whose equality is equality of bits: `==` would take 0.0 for -0.0."""

import dataclasses
import hashlib
import json

# The engine options of each way to multiply.
ARITHMETIC = {
    "stored": {"activations": "f32"},
    "q8": {"quantize": "q8"},
    "q4": {"quantize": "q4"},
    "bf16x2": {"activations": "bf16"},
    "q8 cache": {"quantize": "q8", "kv_dtype": "q8"},
}


def bits(value):
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: bits(getattr(value, name)) for name in fields}
    if isinstance(value, dict):
        return [[key, bits(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    return value.hex() if isinstance(value, float) else value


def digest(value):
    return hashlib.sha256(json.dumps(bits(value)).encode()).hexdigest()[:16]
