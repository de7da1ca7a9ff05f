"""The rewrite behind `enable_conditionals=True`. What it calls is in control.py. New code keeps the user's lines.

The statements of an `if` stay where they are, so with a Python condition everything works as it did:

    with control.If(test, {"x": lambda: x}, []) as fork:
        if fork.runs(0): ...
        if fork.is_node: x, = fork.leave()    # back to the values before
        if fork.runs(1): ...
        if fork.is_node: x, = fork.leave()    # the merged values
"""

import ast
import copy
from collections.abc import Iterable, Iterator
from typing import Any

# Names that end in two underscores are not mangled in a class.
CONTROL, CONVERT, RESULT = "__control__", "__converted__", "__result__"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def rewritten(definition: ast.FunctionDef | ast.Lambda) -> ast.stmt:
    if isinstance(definition, ast.Lambda):
        return ast.copy_location(ast.Expr(_Rewriter().visit(definition)), definition)
    definition.decorator_list = []
    result: ast.stmt = _Rewriter().visit(definition)
    return result


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._forks = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if node.decorator_list or any(isinstance(part, ast.Yield | ast.YieldFrom) for part in _within(node.body)):
            return node  # a decorator may want it as it is; if it is called, it is converted then
        if any(isinstance(statement, ast.If) and _returns(statement) for statement in node.body):
            node.body = [*_single_exit(node.body, node), *_code(f"return {RESULT}", node.body[-1])]
        return self.generic_visit(node)

    def visit_ClassDef(self, node: ast.AST) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        node.func = _call(CONVERT, node.func, node.func)
        return node

    def visit_If(self, node: ast.If) -> Any:
        stores = [p for p in _within(node.body + node.orelse) if isinstance(getattr(p, "ctx", None), ast.Store)]
        names = dict.fromkeys(part.id for part in stores if isinstance(part, ast.Name))
        names |= dict.fromkeys(p.name for p in _within(node.body + node.orelse) if isinstance(p, ast.FunctionDef))
        owners = [part.value for part in stores if isinstance(part, ast.Attribute | ast.Subscript)]
        plain = [o for o in owners if not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(o))]
        containers = "".join(f"lambda: {text}, " for text in dict.fromkeys(map(ast.unparse, plain)))
        variables = "".join(f"{name!r}: lambda: {name}, " for name in names)
        self.generic_visit(node)
        self._forks += 1
        fork = f"__fork{self._forks}__"
        leave = f" if {fork}.is_node: [{', '.join(names)}] = {fork}.leave()\n"
        start = f"with {CONTROL}.If(..., {{{variables}}}, [{containers}]) as {fork}:\n"
        (block,) = _code(f"{start} if {fork}.runs(0): pass\n{leave} if {fork}.runs(1): pass\n{leave}", node.test)
        block.items[0].context_expr.args[0] = node.test
        block.body[0].body, block.body[2].body = node.body, node.orelse or block.body[2].body
        return block

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        if not _can_wait(node.body, node.orelse):
            return node
        return _call(f"{CONTROL}.choose", node, node.test, _later(node.body), _later(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        if not _can_wait(*node.values[1:]):
            return node
        *firsts, result = node.values
        for first in reversed(firsts):
            result = _call(
                f"{CONTROL}.{'both' if isinstance(node.op, ast.And) else 'either'}", node, first, _later(result)
            )
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        return _call(f"{CONTROL}.negated", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> Any:
        """`a < x < b` is `a < x and x < b`, if reading x twice is harmless."""
        middle = [part for operand in node.comparators[:-1] for part in ast.walk(operand)]
        if not middle or any(isinstance(part, ast.Call | ast.NamedExpr) for part in middle):
            return self.generic_visit(node)
        pairs = zip([node.left, *copy.deepcopy(node.comparators)], node.ops, node.comparators, strict=False)
        tests: list[ast.expr] = [ast.copy_location(ast.Compare(a, [op], [b]), node) for a, op, b in pairs]
        return self.visit(ast.copy_location(ast.BoolOp(ast.And(), tests), node))


def _single_exit(statements: list[ast.stmt], place: ast.AST) -> list[ast.stmt]:
    """Turn each `return` under an `if` into an assignment. What follows the `if` moves into the sides that go on."""
    for n, statement in enumerate(statements):
        if isinstance(statement, ast.Return):
            (assignment,) = _code(f"{RESULT} = None", statement)
            assignment.value = statement.value or assignment.value
            return [*statements[:n], assignment]
        if isinstance(statement, ast.If) and _returns(statement):
            rest = statements[n + 1 :]
            statement.body = _single_exit(statement.body + copy.deepcopy(rest), statement)
            statement.orelse = _single_exit(statement.orelse + rest, statement)
            return statements[: n + 1]
    return statements + _code(f"{RESULT} = None", place)


def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(part, ast.Return) for part in _within([statement]))


def _within(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and their parts, but not those of other scopes."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            yield from _within(ast.iter_child_nodes(node))


def _can_wait(*expressions: ast.expr) -> bool:
    """Whether they mean the same inside a lambda."""
    parts = [part for expression in expressions for part in ast.walk(expression)]
    return not any(
        isinstance(p, ast.NamedExpr) or (isinstance(p, ast.Name) and p.id in ("super", "locals")) for p in parts
    )


def _code(text: str, place: ast.AST) -> list[Any]:
    module = ast.parse(text)
    for part in ast.walk(module):
        ast.copy_location(part, place)
    return module.body


def _call(function: str, place: ast.AST, *arguments: ast.expr) -> Any:
    call = _code(f"{function}()", place)[0].value
    call.args = list(arguments)
    return call


def _later(expression: ast.expr) -> Any:
    function = _code("lambda: None", expression)[0].value
    function.body = expression
    return function
