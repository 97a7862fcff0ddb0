"""A new setting must come with a test of its effect, marked `@pytest.mark.setting("name")`."""

import ast
import dataclasses
import functools

from helpers import TESTS

from relive.configs import Config

SETTINGS = {field.name for field in dataclasses.fields(Config)}


def marks_in(source):
    """The names in the `setting` marks that decorate test functions."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if not (isinstance(node, ast.FunctionDef) and node.name.startswith("test")):
            continue
        for mark in node.decorator_list:
            if isinstance(mark, ast.Call) and ast.unparse(mark.func) == "pytest.mark.setting":
                names.update(ast.literal_eval(argument) for argument in mark.args)
    return names


@functools.cache
def marked():
    """Read from the files, since a process may have collected only some of the tests."""
    names = set()
    for path in TESTS.rglob("test_*.py"):
        names |= marks_in(path.read_text("utf-8"))
    return names


def test_every_setting_has_a_test_of_its_effect():
    untested = sorted(SETTINGS - marked())
    assert not untested, f"test the effect of {untested}, and mark it with pytest.mark.setting"


def test_every_mark_names_a_setting():
    unknown = sorted(marked() - SETTINGS)
    assert not unknown, f"{unknown} are marked as settings, but Config has no such fields"


def test_only_a_mark_on_a_test_counts():
    source = """
@pytest.mark.setting("one", "two")
def test_both(): ...

@pytest.mark.setting("on_a_helper")
def helper(): ...

# @pytest.mark.setting("in_a_comment")
@pytest.mark.skip("another_mark")
def test_other(): ...
"""
    assert marks_in(source) == {"one", "two"}
