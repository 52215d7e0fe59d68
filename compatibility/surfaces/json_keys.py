"""The keys of what is printed or sent as JSON."""

from compatibility.outline import Outline


def keys_of(*values: object) -> Outline:
    """All that any of `values` has. The items of a list count as one."""
    children: dict[str, list[object]] = {}
    pending = list(values)
    while pending:
        match pending.pop():
            case dict() as mapping:
                for key, value in mapping.items():
                    children.setdefault(key, []).append(value)
            case list() as items:
                pending += items
    return {key: keys_of(*children[key]) for key in sorted(children)}
