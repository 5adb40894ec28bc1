"""Libraries rename their private names without notice, so the source uses none."""

import ast

from support.user import ROOT

# Python's own only look private. `_cli` is lm-eval's, which is pinned to one release.
ALLOWED = {"_asdict", "_cli", "_exit", "_fields", "_make", "_replace"}
SOURCE = [path for folder in ("orchestrator", "workers") for path in sorted((ROOT / folder).rglob("*.py"))]


def is_private(name):
    return name.startswith("__ray") or (name.startswith("_") and not name.endswith("__") and name not in ALLOWED)


def names_of_others(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name("self" | "cls")):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                yield name
            case ast.Call(func=ast.Name("getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(str(name)), *_]):
                yield name
            case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                yield from name.split(".")


def test_scan_finds_each_way_of_using_a_private_name():
    code = "from a._b import _c; m._d; f(_e=1); getattr(m, '_f'); m.__ray_call__; self._mine; m.__name__"
    found = sorted(filter(is_private, names_of_others(ast.parse(code))))
    assert found == ["__ray_call__", "_b", "_c", "_d", "_e", "_f"]


def test_source_uses_no_private_name_of_another_object():
    used = [(path.name, name) for path in SOURCE for name in names_of_others(ast.parse(path.read_text()))]
    assert len(SOURCE) > 100 and [pair for pair in used if is_private(pair[1])] == []
