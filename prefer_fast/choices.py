"""The named options, kept free of torch so that the command line can list them at once."""

from typing import Literal, get_args

from prefer_fast.errors import PreferError

Backend = Literal["auto", "triton", "numba", "torch"]
Method = Literal["stable", "paper", "ensemble", "zero-shot"]
Elbow = Literal["chord", "kneed"]
Score = Literal["combined", "similarity", "variance"]
Precision = Literal["auto", "float32", "float16", "bfloat16", "int8"]
WeightType = Literal["float16", "bfloat16", "float32", "int8"]
Split = Literal["images", "classes"]
OutputFormat = Literal["table", "csv", "json", "jsonl", "parquet", "html"]

DEFAULT_MODEL = "ViT-B-16"


def check_choice(name: str, value: object, choices: object) -> None:
    """Refuse a `value` that is not one of the Literal type `choices`."""
    if value not in get_args(choices):
        raise PreferError(f"{name} must be one of {', '.join(get_args(choices))}; got {value!r}")
