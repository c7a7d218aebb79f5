"""Every public function, class and method has a full docstring. test_docs.py runs the examples."""

import dataclasses
import inspect
import re

import pytest

import pathnet

DOCUMENTED_OVERRIDES = {"forward", "step", "fit", "predict"}
"""Other overrides of PyTorch's or scikit-learn's methods mean what they mean there."""


def public_functions_and_classes():
    for module in (pathnet, pathnet.data, pathnet.functional, pathnet.sklearn):
        for name in module.__all__:
            if callable(found := getattr(module, name)):
                yield f"{module.__name__}.{name}", found


def public_methods(owner):
    foreign = [base for base in owner.__mro__ if not base.__module__.startswith("pathnet")]
    for name, method in inspect.getmembers(owner, inspect.isroutine):
        is_own = (getattr(method, "__module__", None) or "").startswith("pathnet")
        overrides = any(hasattr(base, name) for base in foreign)
        if is_own and name[0] != "_" and (not overrides or name in DOCUMENTED_OVERRIDES):
            yield f"{owner.__name__}.{name}", method


TOP_LEVEL = dict(public_functions_and_classes())
METHODS = {
    name: method
    for owner in filter(inspect.isclass, TOP_LEVEL.values())
    for name, method in public_methods(owner)
}


def section(text, title):
    """The indented lines under a heading such as "Args:"."""
    found = re.search(rf"^{title}:\n((?:(?:    .*)?\n)+)", text + "\n", re.MULTILINE)
    return found[1] if found else ""


def described_names(text):
    entries = section(text, "Args") + section(text, "Attributes")
    heads = re.findall(r"^    ([*\w, ]+): +\S", entries, re.MULTILINE)
    return {name.strip(" *") for head in heads for name in head.split(",")}


def parameters(public):
    """A record's fields count, unless its repr hides them."""
    fields = dataclasses.fields(public) if dataclasses.is_dataclass(public) else ()
    hidden = {"self", *(field.name for field in fields if not field.repr)}
    return {name for name in inspect.signature(public).parameters if name[0] != "_"} - hidden


def checks_its_arguments(public):
    function = getattr(public, "__post_init__", public.__init__)
    function = function if inspect.isclass(public) else public
    if not hasattr(function, "__code__") or function.__code__.co_filename.startswith("<"):
        return False  # a record's generated constructor
    return bool(re.search(r"\braise \w|(?<!def )\bchecks?[._]\w+\(", inspect.getsource(function)))


@pytest.mark.parametrize("name", [*TOP_LEVEL, *METHODS])
def test_a_docstring_is_full(name):
    public = (TOP_LEVEL | METHODS)[name]
    text = inspect.cleandoc(public.__doc__ or "")
    missing = sorted(parameters(public) - described_names(text))
    if not text or re.match(r"(It|They)\b", text):
        missing.append("a first line that says what it is or does")
    returns_nothing = inspect.signature(public).return_annotation in (None, "None")
    has_result = section(text, "Returns") or section(text, "Yields")
    if not (inspect.isclass(public) or returns_nothing or has_result):
        missing.append("Returns:")
    if checks_its_arguments(public) and not section(text, "Raises"):
        missing.append("Raises:")
    if name in TOP_LEVEL and ">>>" not in text:
        missing.append("an example")
    assert missing == []
