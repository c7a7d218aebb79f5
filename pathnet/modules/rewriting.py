"""Rewriting a method's source so that its blocks run fused. The method is read, and never called.

In `self.down(relu(self.up(x)))` nothing else can see the values between the calls, and no grad
mode, autocast or checkpoint can begin or end there. So that expression may be replaced, whatever
the rest of the method does. The same goes for a row of statements that pass one value along.
"""

import __future__

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from pathnet.modules.blocks import DROPOUT, MIDDLES, RELU, role_of

Roles = tuple[tuple[str, str], ...]
"""The module's attributes that are a "linear", a "relu" or a "dropout"."""


class Rewrite(NamedTuple):
    """The blocks in a method's source, and a function that runs them fused.

    Attributes:
        blocks: the names of each block's parts.
        function: the method, with `pathnet_block(self, names, x, original, rate)` for each block.
            It takes `pathnet_block` as a keyword. `original(x)` is the block's own expression, and
            `rate` is that of a call of `F.dropout`, if there is one.
        skip_reason: why no block was found, if none was.
        functions: dotted names such as ("F", "relu"), with the role that each was taken to have.
        reads_class: whether the method uses the class of `self`, which `fuse` would change.
    """

    blocks: tuple[tuple[str, ...], ...] = ()
    function: Any = None
    skip_reason: str = "the source shows no ReLU whose output goes only to the second Linear"
    functions: tuple[tuple[tuple[str, ...], str], ...] = ()
    reads_class: bool = False


class _Step(NamedTuple):
    """A call of a Linear, a ReLU or a dropout in the source."""

    name: str
    role: str
    holder: Any  # the node whose first argument, or whose value, is the step's input
    rate: ast.expr | None = None

    @property
    def input(self) -> ast.expr:
        return self.holder.args[0] if isinstance(self.holder, ast.Call) else self.holder.value

    def swap_input(self, new: ast.expr) -> ast.expr:
        old = self.input
        if isinstance(self.holder, ast.Call):
            self.holder.args[0] = new
        else:
            self.holder.value = new
        return old


def rewrite(method: Any, roles: Roles) -> Rewrite:
    """Return the rewrite of the method as it is now. A reload may change a function in place."""
    if not roles:
        return Rewrite()
    if hasattr(method, "__wrapped__"):
        return Rewrite(skip_reason=f"its {method.__name__} has a decorator")
    found = _rewrite(method, method.__code__, roles)
    for path, role in found.functions:
        if role_of(_resolve(method, path)) != role:
            return Rewrite(skip_reason=f"{'.'.join(path)} is no longer PyTorch's {role}")
    if found.function is not None:
        found.function.__defaults__ = method.__defaults__
        found.function.__kwdefaults__ = method.__kwdefaults__
    return found


@functools.lru_cache(256)
def _rewrite(method: FunctionType, code: CodeType, roles: Roles) -> Rewrite:
    if not code.co_argcount or {"locals", "vars", "eval", "exec"} & set(code.co_names):
        return Rewrite()
    source = next(_sources(method), None)
    if source is None:
        linecache.checkcache(code.co_filename)  # it may hold the file from before a reload
        source = next(_sources(method), None)
    if source is None:
        return Rewrite(
            skip_reason="the source of its code is missing, or has changed since it was loaded"
        )
    (tree, definition), owner = source, code.co_varnames[0]
    own_class = rf"\b(type\({owner}\)|{owner}\.__class__)(?!\.__name__)"
    reads_class = re.search(own_class, ast.unparse(definition)) is not None
    rewriter = _Rewriter(method, dict(roles))
    rewriter.rewrite(definition)
    if not rewriter.blocks:
        return Rewrite()
    new, cells = _compiled(tree, code), _cells(method)
    closure = tuple(cells[name] for name in new.co_freevars)
    return Rewrite(
        blocks=tuple(dict.fromkeys(rewriter.blocks)),
        function=FunctionType(new, method.__globals__, closure=closure),
        functions=tuple(rewriter.functions.items()),
        reads_class=reads_class,
    )


def _sources(method: FunctionType) -> Iterator[tuple[ast.Module, ast.FunctionDef]]:
    """Yield a tree that compiles to the very code that runs, and the method's place in it."""
    code = method.__code__
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body = ast.parse("".join(linecache.getlines(code.co_filename, method.__globals__))).body
    except SyntaxError:
        return
    for statement in body:
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef) and _starts_at(node) == _place(code):
                # A notebook compiles each statement alone, which can give other bytecode.
                trees = ast.Module(body, []), ast.Module([statement], [])
                yield from ((tree, node) for tree in trees if _compiled(tree, code) == code)


def _starts_at(node: ast.FunctionDef) -> tuple[str, int]:
    return node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _compiled(tree: ast.Module, like: CodeType) -> CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        codes = [compile(ast.fix_missing_locations(tree), like.co_filename, "exec", flags, True)]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return next((code for code in codes if _place(code) == _place(like)), codes[0])


def _cells(method: FunctionType) -> dict[str, Any]:
    return dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))


def _resolve(method: FunctionType, path: tuple[str, ...]) -> object:
    """Return what a dotted name such as `torch.nn.functional.relu` now means in the method."""
    if path[0] in method.__code__.co_freevars:
        value = _cells(method)[path[0]].cell_contents
    else:
        value = method.__globals__.get(path[0])
    for name in path[1:]:
        value = vars(value).get(name) if isinstance(value, ModuleType) else None
    return value


def _is_lookup(node: ast.expr) -> bool:
    """Return whether the node is a constant or a dotted name."""
    if isinstance(node, ast.Attribute):
        return _is_lookup(node.value)
    return isinstance(node, ast.Name | ast.Constant)


def _mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name]


def _assigned(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _is_read(name: str, statements: list[ast.stmt]) -> bool:
    """Return whether the statements may read a variable before they overwrite it."""
    for statement in statements:
        if mentions := _mentions(statement, name):
            return _assigned(statement) != name or len(mentions) > 1
    return False


def _evaluated_first(node: ast.expr) -> Iterator[ast.expr]:
    """Yield the node, and each part of it that Python evaluates after nothing but lookups."""
    yield node
    match node:
        case ast.Call(func=function, args=[first, *_]) if _is_lookup(function):
            yield from _evaluated_first(first)
        case ast.Call(func=ast.Attribute(value=first)) | ast.Tuple(elts=[first, *_]):
            yield from _evaluated_first(first)
        case ast.BinOp(left=left, right=right):
            yield from _evaluated_first(right if _is_lookup(left) else left)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, method: FunctionType, roles: dict[str, str]) -> None:
        self.method, self.code, self.roles = method, method.__code__, roles
        self.owner = self.code.co_varnames[0]
        self.blocks: list[tuple[str, ...]] = []
        self.functions: dict[tuple[str, ...], str] = {}

    def rewrite(self, definition: ast.FunctionDef) -> None:
        if not all(isinstance(name.ctx, ast.Load) for name in _mentions(definition, self.owner)):
            return
        for place, statement in enumerate(definition.body):
            if place:
                self._join(definition.body[place - 1], statement, definition.body[place + 1 :])
            self.visit(statement)
        definition.args.kwonlyargs.append(ast.arg("pathnet_block"))
        definition.args.kw_defaults.append(None)

    def visit(self, node: Any) -> Any:
        """Rewrite from the inside out, so that no blocks overlap, and leave inner scopes alone."""
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            return node
        self.generic_visit(node)
        last = self._step(node)
        steps = self._opening(last.input) if last and last.role == "linear" else []
        if not last or tuple(step.role for step in steps[1:]) not in MIDDLES:
            return node
        self.blocks.append(names := tuple(step.name for step in (*steps, last)))
        source = f"pathnet_block({self.owner}, {names}, pathnet_x, lambda pathnet_x: None)"
        call: Any = ast.parse(source, mode="eval").body
        for each in ast.walk(call):
            ast.copy_location(each, node)
        call.args[2] = steps[0].swap_input(call.args[2])
        call.args[3].body = node
        call.args += [step.rate for step in steps if step.rate]
        return call

    def _join(self, before: Any, statement: Any, later: list[ast.stmt]) -> None:
        """Move the steps of `h = relu(self.up(x))` to the one use of h, in the next statement."""
        name = _assigned(before)
        if name not in self.code.co_varnames or name in self.code.co_cellvars:
            return
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
            return
        is_overwritten = _assigned(statement) == name
        if len(_mentions(statement, name)) != (2 if is_overwritten else 1) or not statement.value:
            return
        if not is_overwritten and _is_read(name, later):
            return
        if isinstance(statement, ast.AugAssign) and not _is_lookup(statement.target):
            return
        steps = self._opening(before.value)
        for user in filter(None, map(self._step, _evaluated_first(statement.value))):
            if steps and isinstance(user.input, ast.Name) and user.input.id == name:
                if all(step.rate is None or not _mentions(step.rate, name) for step in steps):
                    before.value = steps[0].swap_input(user.swap_input(before.value))
                return

    def _opening(self, node: ast.expr) -> list[_Step]:
        """Return the Linear, ReLUs and dropouts that make up the node, in order, or nothing."""
        step = self._step(node)
        if step is None or step.role == "linear":
            return [step] if step else []
        steps = self._opening(step.input)
        return steps and [*steps, step]

    def _step(self, node: ast.AST) -> _Step | None:
        if not isinstance(node, ast.Call):
            return None
        match node:
            case ast.Call(ast.Attribute(attr="relu" | "relu_") as method, [], []):
                return _Step(RELU, "relu", method)
            case ast.Call(args=[] | [ast.Starred(), *_]):
                return None
            case ast.Call(ast.Attribute(ast.Name(self.owner), name), [_], []):
                return _Step(name, self.roles[name], node) if name in self.roles else None
        role = self._function_role(node.func)
        keys = ("p", "training", "inplace") if role == "dropout" else ("inplace",)
        options: dict[Any, ast.expr] = dict(zip(keys, node.args[1:], strict=False))
        options |= {keyword.arg: keyword.value for keyword in node.keywords}
        complete = len(options) == len(node.args) - 1 + len(node.keywords)
        if not (
            complete and options.keys() <= set(keys) and all(map(_is_lookup, options.values()))
        ):
            return None
        if role == "dropout":
            training = options.get("training", ast.Constant(True))
            rate = ast.IfExp(training, options.get("p", ast.Constant(0.5)), ast.Constant(0.0))
            return _Step(DROPOUT, "dropout", node, rate)
        return _Step(RELU, "relu", node) if role == "relu" else None

    def _function_role(self, node: ast.expr) -> str | None:
        """Return "relu" or "dropout" if the node names that function, and note the name."""
        path = tuple(ast.unparse(node).split("."))
        if not _is_lookup(node) or path[0] in self.code.co_varnames + self.code.co_cellvars:
            return None
        function = _resolve(self.method, path)
        role = role_of(function) if callable(function) else None
        if role is None or isinstance(function, nn.Module) or role == "linear":
            return None
        self.functions[path] = role
        return role
