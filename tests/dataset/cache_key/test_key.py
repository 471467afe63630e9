import functools
import sys
import threading

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import samerun as sr
from samerun._dataset.cache_key.key import cache_key

from harness import run_python
from reading import reference_module

# Each defines `f`, and does something else when @ is 1 than when it is 2.
PROGRAMS = [
    "f = lambda x: x + @",
    "def f(x, a=@): return a",
    "def f(x, *, a=[{'k': @}]): return a",
    "f = (lambda a: lambda x: a)(@)",
    "A = @\ndef g(): return [A for _ in 'a']\ndef f(x): return f(g())",
    "A = @\nf = lambda x: globals()['A']",
    "f = functools.partial(max, @)",
    "f = functools.cache(lambda x: @)",
    "f = {'a': @}.get",
    "f = torch.no_grad()(lambda x: @)",
    "f = np.vectorize(lambda x: @)",
    "import re\nf = re.compile('a{@}').match",
    "class A:\n  n = @\nclass B(A):\n  def m(self, x): return super().n\nf = B().m",
    "class A:\n  __slots__ = 'n',\nf = A()\nf.n = @",
    "class A:\n  n = property(lambda self: @)\nf = A()",
    "import enum\nclass E(enum.Enum):\n  A = @\nf = lambda x: E.A",
    "import dataclasses\nf = dataclasses.make_dataclass('D', [('n', int, @)])",
    "f = np.zeros(9999)\nf[5000] = @",
    "f = np.zeros(4, 'i@')[:0]",
    "f = torch.nn.Linear(1, 1, bias=False).bfloat16()\nf.weight.data.fill_(@)",
    "f = sr.Dataset([{'a': [0, @]}])",
    "f = sr.Dataset(range(9)).select([@, 0, 5])",
    "f = [{'a': (0, [n == 299 and @])} for n in range(300)]",
    "f = [[np.float32(n == 99 and @)] for n in range(100)]",
    "f = pc.field('a') > @",
    "f = [1, 1.0][@ - 1]",
    "f = np.random.default_rng(@)",
]


def defined(program):
    space = {"__name__": "__main__", "functools": functools, "np": np, "pc": pc, "torch": torch}
    exec(program, space := space | {"sr": sr})
    return space["f"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_key_follows_behaviour_and_not_line_numbers(program):
    one, two = (program.replace("@", n) for n in "12")
    key = cache_key(defined(one))
    assert key.failure is None
    assert key == cache_key(defined(f"\n\nunused = 3\n{one}")) != cache_key(defined(two))


def test_the_users_modules_count_by_what_is_read_of_them(tmp_path, monkeypatch):
    (tmp_path / "some_settings.py").write_text("SIZE = OTHER = 1\ndef size(): return SIZE")
    monkeypatch.syspath_prepend(tmp_path)
    function = defined("def f(x):\n  import some_settings\n  return some_settings.size()")
    key = cache_key(function)
    settings = sys.modules.pop("some_settings")
    monkeypatch.setitem(sys.modules, "some_settings", settings)
    settings.OTHER = 2
    assert cache_key(function) == key
    settings.SIZE = 2
    assert cache_key(function) != key


def test_only_the_environment_variables_that_are_named_count(monkeypatch):
    function = defined("import os\nf = lambda x: os.environ.get('SOME_SIZE')")
    key = cache_key(function)
    monkeypatch.setenv("RANK", "3")
    assert cache_key(function) == key
    monkeypatch.setenv("SOME_SIZE", "3")
    assert cache_key(function) != key


def test_a_column_name_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "output").mkdir()
    assert cache_key(lambda row: row["output"], {"output": threading.Lock()}).paths == ()
    assert cache_key(lambda row, root="output": root).paths == ("output",)


SCRIPT = """
import dataclasses, enum, logging, pickle, random, re, sys, threading, typing
import numpy as np, pyarrow.compute as pc, samerun as sr
from samerun._dataset.cache_key.key import cache_key
class Side(enum.Enum):
    A, B, C = "abc"
@dataclasses.dataclass
class Options:
    words: set[str]
    lock: typing.Any = None
class Row(typing.NamedTuple):
    a: int
options = Options({"a", "b", "c", ("d", 1), *Side}, threading.Lock())
log, pattern, choice = logging.getLogger("x"), re.compile("a"), random.choice
def f(x):
    import csv, xxhash.version
    return log, pattern, options, choice, x in {"p", "q", "r"}, np.sqrt, np.sum, Row
if sys.argv[1] == "used":
    f(1), pickle.dumps(Options(set())), log.info("a"), pattern.match("a")
key = cache_key(sr.Dataset(range(3)).map(f), pc.field("a").isin(["x"]) & (pc.field("b") > 1))
print(key, key.failure)
"""


def test_a_key_is_equal_in_every_process(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    printed = []
    for seed, state in enumerate(["fresh", "used"]):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        printed.append(run_python(script, state).output)
    assert printed[0] == printed[1]
    assert printed[0].endswith(" None\n")


@pytest.mark.engines
def test_a_tokenizer_counts_by_vocabulary_and_settings_but_not_by_use():
    tokenizers, transformers = reference_module("tokenizers"), reference_module("transformers")

    def made(word="a", **settings):
        model = tokenizers.models.WordLevel({"?": 0, word: 1}, "?")
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(model), pad_token="?", **settings
        )

    key, used = cache_key(made()), made()
    used(["a", "b"], padding=True, truncation=True, max_length=4)
    assert cache_key(used) == key
    used.add_tokens(["c"])
    assert len({key, *map(cache_key, [used, made("b"), made(padding_side="left")])}) == 4


@pytest.mark.engines
def test_a_hugging_face_data_set_counts_by_its_rows():
    keys = [
        cache_key(reference_module("datasets").Dataset.from_dict({"a": [n]})) for n in (1, 1, 2)
    ]
    assert keys[0] == keys[1] != keys[2]
