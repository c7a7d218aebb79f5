"""Proving from a method's source that it holds a block. The method is read, and never called.

In `self.down(relu(self.up(x)))` nothing else can see the values between the calls, and no grad
mode, autocast or checkpoint can begin or end there. So that expression may be replaced, whatever
the rest of the method does. The same goes for a row of statements that pass one value along.
"""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from pathnet.modules.blocks import DROPOUT, MIDDLES, RELU

Roles = tuple[tuple[str, str], ...]
"""The module's attributes that are a "linear", a "relu" or a "dropout"."""


class Proof(NamedTuple):
    """`function` is the method, with `pathnet_block(self, names)(x, rate)` for each block.

    It takes `pathnet_block` as a keyword. `rate` is that of a call of `F.dropout`, if there is one.
    """

    blocks: tuple[tuple[str, ...], ...] = ()
    function: Any = None
    doubt: str = "its source does not show the activations going only from one to the other"


class _Step(NamedTuple):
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


def prove(kind: type, name: str, roles: Roles) -> Proof:
    return _prove(getattr(kind, name), roles) if roles else Proof()


@functools.lru_cache(256)
def _prove(method: FunctionType, roles: Roles) -> Proof:
    if hasattr(method, "__wrapped__"):
        return Proof(doubt=f"its {method.__name__} has a decorator")
    code = method.__code__
    if not code.co_argcount or {"locals", "vars", "eval", "exec"} & set(code.co_names):
        return Proof()
    for tree, definition in _sources(method):
        reader = _Reader(method, dict(roles))
        reader.rewrite(definition)
        if not reader.blocks:
            return Proof()
        new, cells = _compiled(tree, code), _cells(method)
        closure = tuple(cells[name] for name in new.co_freevars)
        function = FunctionType(new, method.__globals__, None, method.__defaults__, closure)
        function.__kwdefaults__ = method.__kwdefaults__
        return Proof(tuple(dict.fromkeys(reader.blocks)), function)
    return Proof(doubt="the source of its code is missing, or has changed since it was loaded")


def _sources(method: FunctionType) -> Iterator[tuple[ast.Module, ast.FunctionDef]]:
    """A tree that compiles to the very code that runs, and the method's place in it."""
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


def _is_lookup(node: ast.expr) -> bool:
    """Whether it is a constant or a dotted name."""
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


def _evaluated_first(node: ast.expr) -> Iterator[ast.expr]:
    """The node, and those in it before which it evaluates nothing but lookups."""
    yield node
    match node:
        case ast.Call(func=function, args=[first, *_]) if _is_lookup(function):
            yield from _evaluated_first(first)
        case ast.Call(func=ast.Attribute(value=first)) | ast.Tuple(elts=[first, *_]):
            yield from _evaluated_first(first)
        case ast.BinOp(left=left, right=right):
            yield from _evaluated_first(right if _is_lookup(left) else left)


class _Reader(ast.NodeTransformer):
    def __init__(self, method: FunctionType, roles: dict[str, str]) -> None:
        self.method, self.code, self.roles = method, method.__code__, roles
        self.owner = self.code.co_varnames[0]
        self.blocks: list[tuple[str, ...]] = []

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
        """From the inside out, so no two blocks overlap. Inner scopes have names of their own."""
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            return node
        self.generic_visit(node)
        last = self._step(node)
        steps = self._opening(last.input) if last and last.role == "linear" else []
        if not last or [step.role for step in steps[1:]] not in MIDDLES:
            return node
        self.blocks.append(names := tuple(step.name for step in (*steps, last)))
        block = ast.parse(f"pathnet_block({self.owner}, {names})", mode="eval").body
        for each in ast.walk(block):
            ast.copy_location(each, node)
        arguments = [steps[0].input, *(step.rate for step in steps if step.rate)]
        return ast.copy_location(ast.Call(block, arguments, []), node)

    def _join(self, before: Any, statement: Any, later: list[ast.stmt]) -> None:
        """Move the steps of `h = relu(self.up(x))` to the one use of h, in the next statement."""
        name = _assigned(before)
        if name not in self.code.co_varnames or name in self.code.co_cellvars:
            return
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
            return
        ends = _assigned(statement) == name
        if len(_mentions(statement, name)) != 1 + ends or not statement.value:
            return
        following = [each for each in later if _mentions(each, name)][: not ends]
        if any(_assigned(each) != name or len(_mentions(each, name)) > 1 for each in following):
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
        """A Linear and the ReLUs and dropouts after it, in order, or else nothing."""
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
        function = self._named(node.func)
        keys = ("p", "training", "inplace") if function is F.dropout else ("inplace",)
        options: dict[Any, ast.expr] = dict(zip(keys, node.args[1:], strict=False))
        options |= {keyword.arg: keyword.value for keyword in node.keywords}
        complete = len(options) == len(node.args) - 1 + len(node.keywords)
        if not (
            complete and options.keys() <= set(keys) and all(map(_is_lookup, options.values()))
        ):
            return None
        if function is F.dropout:
            training = options.get("training", ast.Constant(True))
            rate = ast.IfExp(training, options.get("p", ast.Constant(0.5)), ast.Constant(0.0))
            return _Step(DROPOUT, "dropout", node, rate)
        is_relu = any(function is relu for relu in (F.relu, torch.relu, torch.relu_))
        return _Step(RELU, "relu", node) if is_relu else None

    def _named(self, node: ast.expr) -> object:
        """What a name such as `torch.nn.functional.relu` means in the method."""
        match node:
            case ast.Name(name) if name in self.code.co_freevars:
                return _cells(self.method)[name].cell_contents
            case ast.Name(name) if name not in self.code.co_varnames + self.code.co_cellvars:
                return self.method.__globals__.get(name)
            case ast.Attribute(value, name) if isinstance(module := self._named(value), ModuleType):
                return vars(module).get(name)
        return None
