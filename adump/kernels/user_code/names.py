"""Which names of a file mean the same in another process that loads it."""

import ast
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def lasting_names(path: Path) -> set[str]:
    """Those that it binds once, and neither in a loop nor only as the main program."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return set()
    bindings = list(_bindings(tree, sure=True))
    counts = Counter(name for name, _ in bindings)
    counts.update(n for node in ast.walk(tree) if isinstance(node, ast.Global) for n in node.names)
    return {name for name, sure in bindings if sure and counts[name] == 1}


def _bindings(node: ast.AST, sure: bool) -> Iterator[tuple[str, bool]]:
    """Each name that is bound at the top level, and whether loading does that exactly once."""
    if isinstance(node, _DEFINITIONS):
        yield node.name, sure
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id, sure
    elif not isinstance(node, _OWN_SCOPES):
        as_main = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        sure = sure and not (as_main or isinstance(node, ast.For | ast.While))
        for child in ast.iter_child_nodes(node):
            yield from _bindings(child, sure)
