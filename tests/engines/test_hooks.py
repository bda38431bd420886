import sys
from contextlib import ExitStack
from types import ModuleType

import pytest

from engine_plugin.engines._hooks import around_until, missing_patch_points, replace_everywhere


def norm(x, weight, eps=1e-6, *, out=None):
    pass


def passes_on(*args, **kwargs):
    pass


@pytest.mark.parametrize(
    "function",
    [
        "norm",
        "norm(x, weight, eps, out=)",
        "norm(x, weight, ...)",
        "norm(x, weight=, out=, ...)",
        "norm(x, *args)",
        "passes_on(x, weight, eps=)",
    ],
)
def test_a_signature_that_fits_our_use_is_accepted(function):
    assert missing_patch_points([f"{__name__}:{function}"]) == []


@pytest.mark.parametrize(
    "listed",
    [
        pytest.param("", id="gained parameters"),
        pytest.param("x, weight, eps", id="a replacement would drop one"),
        pytest.param("x, ...", id="gained a required one"),
        pytest.param("weight, x, ...", id="reordered"),
        pytest.param("x, gamma, ...", id="renamed"),
        pytest.param("x, weight, bias=, ...", id="lost a keyword"),
        pytest.param("x, weight, eps, out", id="became keyword-only"),
        pytest.param("self, *args", id="starts otherwise"),
    ],
)
def test_a_changed_signature_is_named(listed):
    assert missing_patch_points([f"{__name__}:norm({listed})"]) == [
        f"{__name__}:norm takes (x, weight, eps, out), not ({listed})"
    ]


def test_a_torch_op_is_held_to_its_schema():
    add = "torch:ops.aten.add.Tensor"
    assert missing_patch_points([f"{add}(self, other, alpha=)", f"{add}(self, other, ...)"]) == []
    assert missing_patch_points([f"{add}(self, other)"]) == [
        f"{add} takes (self, other, alpha), not (self, other)"
    ]


def test_a_missing_function_is_named_without_its_parameters():
    (problem,) = missing_patch_points([f"{__name__}:gone(x)"])
    assert problem.startswith(f"{__name__}:gone is missing (AttributeError")


def test_a_temporary_hook_leaves_its_owner_as_it_was():
    class Group:
        def size(self):
            return 2

    group, method = Group(), Group.size
    with ExitStack() as undo:
        around_until(undo, Group, "size", lambda original, self: original(self) + 1)
        around_until(undo, group, "size", lambda original: original() * 10)
        assert group.size() == 30
    assert Group.size is method and vars(group) == {}


def test_a_function_is_replaced_under_every_name_that_it_was_imported_by(monkeypatch):
    home, user = ModuleType("home"), ModuleType("user")
    home.double = user.double = user.twice = lambda x: 2 * x
    user.other = abs
    for module in (home, user):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    replace_everywhere("home:double", lambda stock: lambda x: stock(x) + 1)
    assert (home.double(1), user.double(1), user.twice(1), user.other) == (3, 3, 3, abs)
