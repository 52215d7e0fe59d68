"""What the bodies of all requests are made of.

A null field is an absent one. A field that its body neither declares nor refuses is ignored.
"""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from opdock_llm.server import unsupported

MAX_DEPTH = 48
MAX_PARTS = 1 << 15
"""The most messages, content parts and tool calls that a chat may have together."""
MAX_TOOLS = 512


class FieldError(ValueError):
    """Blames one field, from a validator of the whole object that it is in."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field} {reason}")
        self.field, self.reason = field, reason


def shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        items = (x for each in level for x in (each.values() if type(each) is dict else each))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return value
    raise ValueError(f"this is nested more than {MAX_DEPTH} deep")


def few_parts(messages: Any) -> Any:
    """Counts a chat's parts first, since the event loop does nothing else while it validates."""
    level, count = [messages] if isinstance(messages, list) else [], 0
    while level:
        if (count := count + sum(map(len, level))) > MAX_PARTS:
            raise ValueError(f"there may be at most {MAX_PARTS:,}, with their parts and calls")
        objects = (item for items in level for item in items if isinstance(item, dict))
        level = [x for each in objects for x in each.values() if x and isinstance(x, list)]
    return messages


T = TypeVar("T")
Some = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first error, however long the list is."""
JsonObject = Annotated[dict[str, Any], AfterValidator(shallow)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
BY_TYPE = Field(discriminator="type")
"""For a union whose members differ in their field `type`."""
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    refused: ClassVar[unsupported.Table] = {}
    """Fields that must have a neutral value, unless the class declares them."""

    @model_validator(mode="before")
    @classmethod
    def _normalized(cls, fields: Any) -> Any:
        """Drops null fields, refuses unsupported ones, and reads `1.0` as a whole number."""
        if not isinstance(fields, dict):
            raise ValueError("this must be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(cls.refused.keys() & given.keys()):
            if name not in cls.model_fields and not cls.refused[name](given[name], given):
                raise FieldError(name, "is not supported here, except at a value with no effect")
        return given | {k: int(x) for k, x in given.items() if type(x) is float and x.is_integer()}


class LoraScale(Body):
    id: Annotated[int, Field(ge=0)]
    scale: float = 0


LoraScales = Annotated[Some[LoraScale], Field(max_length=1024)]
