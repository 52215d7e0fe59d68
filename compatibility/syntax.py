"""Reads the parts of a signature."""

import ast


def text(node: ast.expr | None) -> str:
    return ast.unparse(node) if node else ""


def defaults(args: ast.arguments) -> dict[str, str]:
    positional = [*args.posonlyargs, *args.args]
    pairs = [
        *zip(positional[::-1], args.defaults[::-1], strict=False),
        *zip(args.kwonlyargs, args.kw_defaults, strict=True),
    ]
    return {x.arg: text(default) for x, default in pairs if default}


def choices(annotation: ast.expr | None) -> list[str]:
    """The members of a union. Each value of a `Literal` is one."""
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            return choices(left) + choices(right)
        case ast.Subscript(ast.Name("Literal"), ast.Tuple(values)):
            return [f"Literal[{text(value)}]" for value in values]
    return [text(annotation)]
