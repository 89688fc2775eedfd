"""Compiles a layer's `message`, or a step like it, so that its gathered rows can stay ungathered.

The step keeps its statements, their order, its globals and its line numbers. It gains the keyword
`_gpuops`, an `Edges`, through which these go:

    x_j * w, x_j.view(...)    times, view: where the result is only named or returned
    (q_i * k_j).sum(...)      sum_product
    x_j + x_i, x_j - x_i      add
    softmax(...), spmm(...)   the method of that name, which first sees whether it is PyG's function
    any other use of x_j      real, which gathers it

So whatever else the step calls, stores or returns gets plain tensors.
"""

import ast
import dis
import functools
import linecache
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

_HELPER = "_gpuops"
_FUNCTIONS = "softmax", "spmm"
_VIEWS = "view", "reshape"
# Ungathered rows have these too.
_PROPERTIES = "shape", "size", "dim", "dtype", "device"
_READ_ONLY_METHODS = *_VIEWS, "unsqueeze", "squeeze", "size", "dim"
# With only these, code runs in the order in which it is written, and in one mode of autograd.
_PLAIN_STATEMENTS = ast.Assign, ast.AnnAssign, ast.If, ast.Return, ast.Assert, ast.Raise, ast.Expr
_SCOPES = ast.Lambda, ast.comprehension, ast.Yield, ast.YieldFrom
_UNSAFE_NAMES = {"locals", "vars", "eval", "exec", "set_grad_enabled", _HELPER}


def _nodes_in(definition: ast.FunctionDef) -> Iterator[ast.AST]:
    return (node for statement in definition.body for node in ast.walk(statement))


def _method_of(node: ast.AST) -> str:
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node.func.attr if is_method else ""  # type: ignore[attr-defined]


def _is_product(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)


def _end_of(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _is_plain(node: ast.AST) -> bool:
    """A write in place could reach a table before its rows are gathered."""
    if isinstance(node, ast.stmt):
        return isinstance(node, _PLAIN_STATEMENTS)
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.keyword):
        return node.arg != "out"
    return not (isinstance(node, _SCOPES) or _method_of(node).endswith("_"))


def _helped(method: str, *arguments: ast.expr, keywords: Any = ()) -> ast.Call:
    function = ast.Attribute(ast.Name(_HELPER, ast.Load()), method, ast.Load())
    return ast.Call(function, list(arguments), list(keywords))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, definition: ast.FunctionDef, code: CodeType) -> None:
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._holders = self._locals - {code.co_varnames[0]}
        # Such a call may write to a factor, so a product before it is computed where it stands.
        calls = (node for node in _nodes_in(definition) if isinstance(node, ast.Call))
        ends = (_end_of(call) for call in calls if _method_of(call) not in _READ_ONLY_METHODS)
        self._last_call = max(ends, default=(0, 0))

    def _deferred(self, node: Any) -> ast.expr:
        """As `visit`, for a place that can take ungathered rows."""
        if isinstance(node, ast.Name):
            return node
        if isinstance(node, ast.IfExp):
            branches = self._deferred(node.body), self._deferred(node.orelse)
            found: ast.expr = ast.IfExp(self.visit(node.test), *branches)
        elif _is_product(node) and _end_of(node) >= self._last_call:
            found = _helped("times", self._deferred(node.left), self._deferred(node.right))
        elif _method_of(node) in _VIEWS and not node.keywords:
            viewed, method = self._deferred(node.func.value), ast.Constant(node.func.attr)
            found = _helped("view", viewed, method, *map(self.visit, node.args))
        else:
            return self.visit(node)
        return ast.copy_location(found, node)

    def _is_global_function(self, node: ast.expr) -> bool:
        name = getattr(node, "attr", None) or getattr(node, "id", None)
        while isinstance(node, ast.Attribute):
            node = node.value
        return name in _FUNCTIONS and isinstance(node, ast.Name) and node.id not in self._locals

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = isinstance(node.ctx, ast.Load) and node.id in self._holders
        return ast.copy_location(_helped("real", node), node) if is_read else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_property = node.attr in _PROPERTIES and isinstance(node.ctx, ast.Load)
        return (
            node if is_property and isinstance(node.value, ast.Name) else self.generic_visit(node)
        )

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        are_names = isinstance(node.left, ast.Name) and isinstance(node.right, ast.Name)
        if not (are_names and isinstance(node.op, (ast.Add, ast.Sub))):
            return self.generic_visit(node)
        subtracts = ast.Constant(isinstance(node.op, ast.Sub))
        return ast.copy_location(_helped("add", node.left, node.right, subtracts), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_none_test = ast.unparse(node).endswith((" is None", " is not None"))
        is_of_name = isinstance(node.left, ast.Name) and len(node.ops) == 1
        return node if is_none_test and is_of_name else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if not all(getattr(each, "id", None) in self._holders for each in node.targets):
            return self.generic_visit(node)
        node.value = self._deferred(node.value)
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = node.value and self._deferred(node.value)
        return node

    def visit_Call(self, node: Any) -> ast.AST:
        if _method_of(node) == "sum" and _is_product(product := node.func.value):
            name, first = "sum_product", [*map(self._deferred, (product.left, product.right))]
        elif self._is_global_function(node.func):
            name, first = getattr(node.func, "attr", None) or node.func.id, [node.func]
        else:
            return self.generic_visit(node)
        rest, keywords = map(self.visit, node.args), map(self.visit, node.keywords)
        return ast.copy_location(_helped(name, *first, *rest, keywords=keywords), node)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _compiled(file: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, and never run, so that names resolve as they did."""
    codes = _codes_in(compile(file, like.co_filename, "exec", dont_inherit=True))
    place = like.co_name, like.co_firstlineno
    return next((each for each in codes if (each.co_name, each.co_firstlineno) == place), None)


def _rewritten(
    function: FunctionType, rewrite: Callable[[ast.FunctionDef, CodeType], bool]
) -> FunctionType | None:
    """None if its source is missing, has changed since it was loaded, or `rewrite` declines."""
    code = function.__code__
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the file's own have been shown
        try:
            file = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
            if _compiled(file, code) != code:
                return None
        except SyntaxError:
            return None
        definitions = (node for node in ast.walk(file) if isinstance(node, ast.FunctionDef))
        # A decorated function's code starts above its definition, so it is not found.
        found = next((each for each in definitions if each.lineno == code.co_firstlineno), None)
        if found is None or not rewrite(found, code):
            return None
        found.args.kwonlyargs.append(ast.arg(_HELPER))
        found.args.kw_defaults.append(None)
        new_code = _compiled(ast.fix_missing_locations(file), code)
    assert new_code is not None
    new = FunctionType(
        new_code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _defer_rows(definition: ast.FunctionDef, code: CodeType) -> bool:
    if definition.args.vararg or definition.args.kwarg or not code.co_argcount:
        return False
    if _UNSAFE_NAMES.intersection(code.co_names) or not all(map(_is_plain, _nodes_in(definition))):
        return False
    definition.body = [*map(_Rewriter(definition, code).visit, definition.body)]
    return True


def may_spare_rows(rewritten: FunctionType | None) -> bool:
    """Whether a rewritten step may do without a row for each edge: it returns a name, or has
    something that defers a product."""
    if rewritten is None:
        return False
    names = [each.opname for each in dis.get_instructions(rewritten)]
    returns_name = any(
        a.startswith("LOAD_FAST") and b == "RETURN_VALUE" for a, b in pairwise(names)
    )
    return returns_name or not {"times", "view", "sum_product"}.isdisjoint(
        rewritten.__code__.co_names
    )


def _replace_gcn_norm(definition: ast.FunctionDef, _: CodeType) -> bool:
    for node in [*_nodes_in(definition)]:
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "gcn_norm":
            node.args.insert(0, node.func)
            node.func = _helped("gcn_norm").func
    return True


@functools.cache
def with_deferred_rows(step: FunctionType) -> FunctionType | None:
    return _rewritten(step, _defer_rows)


def with_our_gcn_norm(forward: FunctionType) -> FunctionType | None:
    """Only `gcn_norm(...)` goes through `_gpuops`, which is then a `Normaliser`."""
    return _rewritten(forward, _replace_gcn_norm)
