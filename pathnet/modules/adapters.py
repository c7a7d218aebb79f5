"""What `fuse` does to a module: it adds a mark, and swaps the class for a subclass.

The methods live on a class so that they follow whichever module is called. A method among the
instance's attributes would be shared with shallow copies, and run the original's weights.
"""

import copyreg
import functools
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from pathnet.functional import NormName
from pathnet.modules import forwards
from pathnet.modules.blocks import class_name
from pathnet.modules.finding import UNFUSED_CLASS
from pathnet.modules.forwards import Method
from pathnet.modules.rewriting import Roles

_METHODS = ("forward", "_ff_block")


class Mark:
    """The attribute `_pathnet` of a model that was given to `fuse`, and of each block's owner.

    Attributes:
        norm: the blocks' norm in `total_path_norm`.
        blocks: the names of the parts of each block that `fuse` found.
        named: the block that the user named, if any.
        roles: the roles of the attributes that the module's own code mentions.
        plain_calls: for each kind of call so far, whether the planner left it to PyTorch.
    """

    norm: NormName | None
    blocks: tuple[tuple[str, ...], ...]
    named: tuple[str, ...] | None
    roles: Roles
    plain_calls: dict[Hashable, bool]

    # Pickles of release 0.3 call only __new__, with three arguments.
    def __new__(cls, norm: Any, blocks: Any, named: Any, roles: Roles = ()) -> "Mark":
        mark = super().__new__(cls)
        mark.norm, mark.blocks, mark.named, mark.roles = norm, blocks, named, roles
        mark.plain_calls = {}
        return mark

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self.norm, self.blocks, self.named, self.roles)


_NO_MARK = Mark(None, (), None)


def mark_of(module: nn.Module) -> Mark:
    """Return the module's mark, or an empty one."""
    return module.__dict__.get("_pathnet", _NO_MARK)


def is_fused(module: nn.Module) -> bool:
    """Return whether the module has the class that `fuse` gives to a block's owner."""
    return hasattr(type(module), UNFUSED_CLASS)


def fuse_module(module: nn.Module) -> None:
    """Give the module its fused class."""
    _swap_class(module, _fused_class)


def unfuse_module(module: nn.Module) -> None:
    """Give the module its own class back, and remove its mark."""
    module.__dict__.pop("_pathnet", None)
    if is_fused(module):
        _swap_class(module, lambda cls: cls)


def _swap_class(module: nn.Module, convert: Callable[[type], type]) -> None:
    """Swap the class, and with it any of its methods that a wrapper has stored on the module."""
    stored = {
        key: name
        for key, value in module.__dict__.items()
        for name in _METHODS
        if isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is getattr(type(module), name, None)
    }
    object.__setattr__(module, "__class__", _converted(type(module), convert))
    for key, name in stored.items():
        if key == name:
            del module.__dict__[key]
        else:
            module.__dict__[key] = MethodType(getattr(type(module), name), module)


def _converted(cls: type, convert: Callable[[type], type]) -> type:
    """Convert the module's own class. `parametrize` and FSDP2 need theirs to stay on top of it."""
    *mixins, base = cls.__bases__
    getstate_module = getattr(vars(cls).get("__getstate__"), "__module__", None)
    if getstate_module == parametrize.__name__ or [*map(class_name, mixins)] == [
        "torch.FSDPModule"
    ]:
        return type(cls.__name__, (*mixins, _converted(base, convert)), dict(vars(cls)))
    return convert(vars(cls)[UNFUSED_CLASS]() if UNFUSED_CLASS in vars(cls) else cls)


def _fused_class(cls: type) -> type:
    replacements = forwards.replacements_for(cls).items()
    return _subclass(cls, tuple((name, getattr(cls, name), new) for name, new in replacements))


@functools.lru_cache(256)
def _subclass(cls: Any, methods: tuple[tuple[str, Method, Method], ...]) -> type:
    """Return a subclass with the same name, which libraries look up and save."""
    current_class = _class_watcher(cls)

    @functools.wraps(cls.__init__)
    def initialize(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if type(self) is subclass:  # a new module, such as a slice of a Sequential, is not fused
            object.__setattr__(self, "__class__", cls)
        cls.__init__(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        """Name the module's own class, since pickle cannot find the subclass by its name."""
        if current_class() is not cls and _follow_reload(self):
            return self.__reduce_ex__(protocol)
        create, args, *state = cls.__reduce_ex__(self, max(protocol, 2))
        if create is copyreg.__newobj__ and args[0] is subclass:  # type: ignore[attr-defined]
            return _new_fused, (cls, *args[1:]), *state
        create, *args = (cls if each is subclass else each for each in (create, *args))
        return create, tuple(args), *state

    def set_state(self: Any, state: Any) -> None:
        cls.__setstate__(self, state)
        _drop_stored_methods(self)

    namespace = {method[0]: _fused_method(cls, current_class, *method) for method in methods}
    subclass = type(cls)(
        cls.__name__,
        (cls,),
        {
            **namespace,
            UNFUSED_CLASS: current_class,
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__doc__": cls.__doc__,
            "__init__": initialize,
            "__reduce_ex__": reduce,
            "__setstate__": set_state,
            "__prepare_scriptable__": _refuse,
        },
    )
    return subclass


def _class_watcher(cls: type) -> Callable[[], type]:
    """Return a function that gives the class which an unfused instance of `cls` now has.

    IPython's %autoreload moves instances to the reloaded class, but only those of exactly the old
    one. An empty such instance shows where the fused ones must follow.
    """
    if hasattr(cls, "__del__") or cls.__new__ is not object.__new__:
        return lambda: cls
    empty: nn.Module = object.__new__(cls)
    nn.Module.__init__(empty)
    return lambda: type(empty)


def _follow_reload(module: nn.Module) -> bool:
    """Fuse the module again, on its reloaded class. Return False if a subclass lies on top."""
    if UNFUSED_CLASS not in vars(type(module)):
        return False
    fuse_module(module)
    return True


def _fused_method(
    cls: type, current_class: Callable[[], type], name: str, original: Method, replacement: Method
) -> Method:
    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current_class() is not cls and _follow_reload(self):
            return getattr(type(self), name)(self, *args, **kwargs)
        current = getattr(cls, name)
        if "_pathnet" not in self.__dict__:  # a wrapper has kept this method since `unfuse`
            return current(self, *args, **kwargs)
        if current is not original:  # the class was patched or reloaded
            return forwards.rewritten_forward(self, current, *args, **kwargs)
        return replacement(self, current, *args, **kwargs)

    method.__name__ = name  # by which a bound method is pickled
    return method


def _refuse(*_: Any) -> None:
    raise TypeError("TorchScript cannot compile a fused model; call pathnet.unfuse(model) first")


def _new_fused(cls: Any, *args: Any) -> nn.Module:
    """Create an empty fused module. Pickles name this function."""
    module = cls.__new__(cls, *args)
    object.__setattr__(module, "__class__", _fused_class(cls))
    return module


class StoredMethod:
    """A method that an earlier release kept among a module's attributes, as read from a pickle.

    Loading it swaps the owner's class. It stays only inside another library's wrapper.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.owner, self.method = state["owner"], state["method"]
        _drop_stored_methods(self.owner)
        fuse_module(self.owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.owner), self.method)(self.owner, *args, **kwargs)


def _drop_stored_methods(module: nn.Module) -> None:
    for name, value in list(module.__dict__.items()):
        if value is _refuse or (name in _METHODS and isinstance(value, StoredMethod)):
            del module.__dict__[name]


# The names in the pickles of release 0.3.
InSequential = InT5 = InOpt = InTorchLayer = AroundEncoderLayer = InProvedCode = StoredMethod
