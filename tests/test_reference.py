"""Every public name has a NumPy-style docstring with an example."""

import inspect
import re

import pytest

import bayes_cnb
from bayes_cnb import CensoredNaiveBayes, Dates, Durations, assessment, pymc

EXPORTS = {
    name: value
    for module in (bayes_cnb, assessment, pymc)
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}


def iterate_public_members(cls):
    """Yield (name, function) for the package's methods of `cls`, and the estimator's properties."""
    for name, member in inspect.getmembers(cls):
        if isinstance(member, property) and cls is CensoredNaiveBayes:
            member = member.fget
        is_in_package = inspect.isfunction(member) and member.__module__.startswith("bayes_cnb")
        if is_in_package and not name.startswith("_"):
            yield f"{cls.__name__}.{name}", member


PUBLIC_OBJECTS = EXPORTS | {
    name: member
    for cls in EXPORTS.values()
    if inspect.isclass(cls) and cls not in (Dates, Durations)  # users only construct these
    for name, member in iterate_public_members(cls)
}


def parse_sections(value):
    """Return the sections of a docstring by heading."""
    _, *pieces = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(value) or "", flags=re.MULTILINE)
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_has_parameters_returns_and_example(name):
    value = PUBLIC_OBJECTS[name]
    sections = parse_sections(value)
    assert ">>> " in sections.get("Examples", "")
    if not inspect.isclass(value):
        assert "Returns" in sections
    elif issubclass(value, Exception) or "Attributes" in sections:  # users do not construct these
        return
    entries = re.findall(r"^\S[^:\n]*", sections.get("Parameters", ""), re.MULTILINE)
    parameters = set(inspect.signature(value).parameters) - {"self"}
    assert parameters <= set(re.findall(r"\w+", " ".join(entries)))


def test_return_types_of_public_functions_are_exported():
    return_types = {
        inspect.get_annotations(value).get("return") for value in PUBLIC_OBJECTS.values()
    }
    package_classes = {
        cls.__name__
        for cls in return_types
        if inspect.isclass(cls) and cls.__module__.startswith("bayes_cnb")
    }
    assert package_classes - set(EXPORTS) == {"Fitted"}  # documented as unstable
