import errno
import subprocess
import sys
import types
from datetime import date
from json import JSONDecodeError

import celery
import celery.exceptions
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chervil import exceptions
from chervil.codec import Codec
from chervil.codec.errors import MAX_MESSAGE_BYTES, describe_error, rebuild_error
from chervil.codec.json import dumps, loads
from chervil.exceptions import RemoteError
from tests.codec.values import SERIALIZERS, nested, scalars, seeded, trees


class Formatted(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


class KeywordOnly(OSError):
    def __init__(self, *, path):
        super().__init__(errno.EACCES, "locked", path)


class Outer:
    class Inner(Exception):
        pass


class Unprintable:
    def __repr__(self):
        raise RuntimeError


@pytest.fixture
def shop(monkeypatch):
    """An imported module, with things in it that record being called."""
    module = types.ModuleType("shop")
    module.calls = []
    module.Error = type("Error", (Exception,), {"__module__": "shop"})
    module.marker = module.__getattr__ = module.calls.append
    module.Marker = type("Marker", (), {"__init__": module.calls.append})
    monkeypatch.setitem(sys.modules, "shop", module)
    return module


def carried(error):
    return rebuild_error(loads(dumps(describe_error(error))))


def test_the_form_is_celerys():
    assert describe_error(KeyError("a", 7)) == {
        "exc_type": "KeyError",
        "exc_message": ["a", 7],
        "exc_module": "builtins",
    }


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        Outer.Inner("bad", date(2030, 1, 2), {"a": b"\xff"}, "\ud800"),
        Formatted(5),
        KeywordOnly(path="orders.csv"),
        OSError("no number"),
        OSError(errno.ENOENT, "missing", "from.txt", None, "to.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        JSONDecodeError("Expecting value", "[", 1),
        subprocess.CalledProcessError(returncode=2, cmd=["ls"]),
        exceptions.NotRegistered("add"),
        exceptions.Retry(when=3),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_comes_back_as_itself(error):
    def facts(each):
        return type(each), each.args, str(each), vars(each), getattr(each, "errno", None)

    assert facts(carried(error)) == facts(error)


def test_a_group_keeps_its_members():
    group = ExceptionGroup("many", [KeyError("a"), ExceptionGroup("more", [Formatted(1)])])
    rebuilt = carried(group)
    assert (type(rebuilt), str(rebuilt), repr(rebuilt.exceptions)) == (
        type(group),
        str(group),
        repr(group.exceptions),
    )


@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_any_error_can_be_stored_in_any_format(serializer):
    cycle = []
    cycle.append(cycle)
    error = ValueError(1, lambda: 0, Unprintable(), cycle, nested(127), 10**5000, "\ud800", date.min)
    error.handle = sys.stdout
    codec = Codec(accept=[serializer])
    blob = codec.seal({"result": describe_error(error, serializer)}, (), serializer)
    rebuilt = rebuild_error(codec.open(blob)["result"])
    assert len(rebuilt.args) == len(error.args)
    assert rebuilt.args[0] == 1
    assert "<lambda>" in rebuilt.args[1]


@pytest.mark.parametrize(
    "args", [["x" * 10**6], ["\0" * 10**6], ["𝄞" * 10**6], [[0] * 10**5], range(10**6)], ids=range(5)
)
def test_an_enormous_message_is_cut(args):
    described = describe_error(ValueError(*args))
    assert MAX_MESSAGE_BYTES / 2 < len(dumps(described)) < MAX_MESSAGE_BYTES + 200
    assert described["exc_message"][-1].endswith("[cut]")


@pytest.mark.parametrize("name", ["marker", "Marker", "lazy", "Error.mro", "calls.append"])
def test_a_stored_name_calls_nothing_but_an_exception_class(shop, name):
    error = rebuild_error({"exc_type": name, "exc_module": "shop", "exc_message": ["x"]})
    assert isinstance(error, RemoteError)
    assert (type(error).__qualname__, error.args, shop.calls) == (name, ("x",), [])


def test_no_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("class Error(Exception): pass")
    monkeypatch.syspath_prepend(tmp_path)
    described = {"exc_type": "Error", "exc_message": [1], "exc_module": "unloaded"}
    assert describe_error(rebuild_error(described)) == described
    assert "unloaded" not in sys.modules


def test_an_exit_does_not_end_the_reader():
    error = carried(SystemExit(3))
    assert isinstance(error, RemoteError)
    assert repr(error) == "SystemExit(3)"


def test_attributes_cannot_replace_methods_or_internals():
    attributes = {"add_note": 1, "__class__": 2, "__notes__": 3, "code": 4}
    assert vars(rebuild_error(describe_error(ValueError()) | {"exc_attributes": attributes})) == {"code": 4}


@pytest.mark.parametrize(
    "name", ["TimeLimitExceeded", "WorkerLostError", "NotRegistered", "TaskRevokedError"]
)
def test_our_errors_and_celerys_stand_for_each_other(name):
    backend = celery.Celery(set_as_current=False).backend
    ours, theirs = getattr(exceptions, name), getattr(celery.exceptions, name)
    assert type(rebuild_error(backend.prepare_exception(theirs("x")))) is ours
    assert type(backend.exception_to_python(describe_error(ours("x"), for_celery=True))) is theirs


def test_celery_ignores_our_extra_keys(shop):
    error = shop.Error("bad", 7)
    error.code = 7
    rebuilt = celery.Celery(set_as_current=False).backend.exception_to_python(describe_error(error))
    assert (type(rebuilt), rebuilt.args) == (shop.Error, ("bad", 7))


junk = trees(scalars, st.sampled_from(["errno", "args", "exc_type"]))


@pytest.mark.parametrize("described", [None, "text", [], {}, {"exc_type": 1}, {"exc_type": "a\0b"}])
def test_malformed_input_is_a_remote_error(described):
    assert type(rebuild_error(described)) is RemoteError


@seeded
@given(
    st.fixed_dictionaries(
        {
            "exc_type": st.sampled_from(["OSError", "ExceptionGroup", "SyntaxError", "UnicodeEncodeError"])
            | junk
        },
        optional=dict.fromkeys(["exc_module", "exc_message", "exc_attributes", "exc_members"], junk),
    )
)
def test_rebuilding_never_fails(described):
    assert isinstance(rebuild_error(described), Exception)
