"""The structural rules of CONTRIBUTING.md that import-linter and ruff cannot express."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORKERS = "workers/grpojob"
ENGINE_NAMES = {"vllm", "sglang", "transformers"}
MAX_TOP_LEVEL_MODULES = 8


@cache
def parse_modules(directory):
    paths = (ROOT / directory).rglob("*.py")
    return {str(path.relative_to(ROOT / directory)): ast.parse(path.read_bytes()) for path in paths}


def find_nodes(directory, predicate, excluded_prefixes=()):
    """Return `path:line` of each syntax node under `directory` that satisfies `predicate`."""
    return [
        f"{path}:{node.lineno}"
        for path, module in parse_modules(directory).items()
        if not path.startswith(excluded_prefixes)
        for node in ast.walk(module)
        if predicate(node)
    ]


def compares_with_string(node, strings):
    """Return whether `node` is a comparison or a `case` pattern with one of `strings`, alone or in a collection."""
    if not isinstance(node, ast.Compare | ast.MatchValue):
        return False
    operands = [element for child in ast.iter_child_nodes(node) for element in getattr(child, "elts", [child])]
    return any(isinstance(operand, ast.Constant) and operand.value in strings for operand in operands)


def test_workers_package_has_few_top_level_modules():
    assert len(list((ROOT / WORKERS).glob("*.py"))) <= MAX_TOP_LEVEL_MODULES


def test_package_initializers_hold_only_a_docstring_and_exports():
    violations = [
        f"{directory}/{path}:{statement.lineno}"
        for directory in (WORKERS, "api/grpojob_api", "operator/grpojob_operator")
        for path, module in parse_modules(directory).items()
        if path.endswith("__init__.py")
        for statement in module.body[bool(ast.get_docstring(module)) :]
        if not ast.unparse(statement).startswith(("from ", "import ", "__all__ = ", "apply_environment_overrides("))
    ]
    assert violations == []


def test_only_the_registry_compares_engine_names():
    def is_engine_comparison(node):
        return compares_with_string(node, ENGINE_NAMES)

    assert find_nodes(WORKERS, is_engine_comparison, ("rollout/engines/registry.py",)) == []


def test_only_platforms_check_the_device():
    def is_device_check(node):
        if isinstance(node, ast.Attribute):
            return node.attr in ("is_cuda", "is_cpu") or ast.unparse(node) == "torch.cuda"
        return compares_with_string(node, {"cuda", "cpu"})

    assert find_nodes(WORKERS, is_device_check, ("platforms/",)) == []


def test_forward_is_assigned_only_by_the_load_time_transforms():
    def is_forward_assignment(node):
        return isinstance(node, ast.Attribute) and node.attr == "forward" and not isinstance(node.ctx, ast.Load)

    assert find_nodes(WORKERS, is_forward_assignment, ("models/parallelize.py",)) == []


def test_only_the_console_stream_forwards_attributes_dynamically():
    def defines_getattr(node):
        return isinstance(node, ast.FunctionDef) and node.name == "__getattr__"

    assert find_nodes(WORKERS, defines_getattr, ("observability/console.py",)) == []


def test_no_test_module_is_imported():
    def imports_test_module(node):
        if not (isinstance(node, ast.ImportFrom) and str(node.module).startswith("tests")):
            return False
        return any(name.startswith("test_") for name in [*node.module.split("."), *(a.name for a in node.names)])

    assert find_nodes("tests", imports_test_module) + find_nodes("benchmarks", imports_test_module) == []
