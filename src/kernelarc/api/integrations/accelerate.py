"""Makes the backend's name known to Accelerate, through which the Trainer of Transformers compiles a model."""

from typing import Any

_NAME = "KERNELARC"


def register_with_accelerate() -> None:
    """Lets `TrainingArguments(torch_compile_backend="kernelarc")` and `Accelerator(dynamo_backend="kernelarc")` pass.

    Accelerate checks the name against an enum, which has no way to register another. This gives that enum Python's
    own hook for a value that it lacks, and changes nothing else.
    """
    from accelerate.utils import DynamoBackend  # type: ignore[import-untyped]

    if _NAME in DynamoBackend:
        return
    member: Any = str.__new__(DynamoBackend, _NAME)
    member._name_ = member._value_ = _NAME
    others = DynamoBackend._missing_
    DynamoBackend._missing_ = staticmethod(lambda value: member if value == _NAME else others(value))
