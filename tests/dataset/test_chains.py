"""Random chains of every operation, against plain lists, with a resume on another topology."""

import functools
import tempfile
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr

from playing import play, seeded, values
from reading import plain

# A sample is {"key": a number, "tokens": a list of numbers}, before and after every link.
documents = st.lists(st.integers(0, 9), min_size=1, max_size=25).map(
    lambda lengths: [
        {"key": i, "tokens": list(range(10 * i + 1, 10 * i + 1 + (length or i == 0)))}
        for i, length in enumerate(lengths)
    ]
)


def shifted(sample, by):
    return {"key": int(sample["key"]) + by, "tokens": [int(t) + by for t in sample["tokens"]]}


def as_document(row):
    tokens = row["tokens"][row["segments"] > 0].tolist()
    return {"key": tokens[0], "tokens": tokens}


def link_map(draw, data, model, folder):
    function = functools.partial(shifted, by=draw(st.integers(0, 3)))
    return data.map(function), list(map(function, model))


def link_filter(draw, data, model, folder):
    divisor = draw(st.integers(2, 4))
    if draw(st.booleans()):
        return data.filter(pc.field("key") >= divisor), [s for s in model if s["key"] >= divisor]
    kept = data.filter(lambda sample: len(sample["tokens"]) % divisor > 0)
    return kept, [sample for sample in model if len(sample["tokens"]) % divisor]


def link_select(draw, data, model, folder):
    ids = draw(st.lists(st.integers(0, len(model) - 1), min_size=1, max_size=20))
    return data.select(ids), [model[i] for i in ids]


def link_concat(draw, data, model, folder):
    more = draw(documents)
    return sr.concat([data.map(functools.partial(shifted, by=0)), more]), model + more


def link_split(draw, data, model, folder):
    """The same split of a plain list of keys tells which rows a side must hold."""
    options = {"seed": draw(st.integers(0, 9)), "key": draw(st.sampled_from([None, "key"]))}
    fractions = {"train": 0.7, "test": 0.3}
    places = sr.Dataset([{"key": s["key"], "place": i} for i, s in enumerate(model)])
    sides = {
        n: [s["place"] for s in side] for n, side in places.split(fractions, **options).items()
    }
    assert sorted(sides["train"] + sides["test"]) == list(range(len(model)))
    return data.split(fractions, **options)["train"], [model[i] for i in sides["train"]]


def link_cache(draw, data, model, folder):
    return data.cache(), model


def link_save(draw, data, model, folder):
    target = tempfile.mkdtemp(dir=folder)
    data.save(target, format=draw(st.sampled_from(["parquet", "arrow"])))
    return sr.read(target).map(functools.partial(shifted, by=0)), model


def link_pack(draw, data, model, folder):
    length, splits = draw(st.integers(1, 12)), draw(st.booleans())
    tokens = [token for sample in model for token in sample["tokens"]]
    packed = data.pack(length=length, column="tokens", split_documents=splits)
    if splits:
        rows = [tokens[at : at + length] for at in range(0, len(tokens), length)]
        return packed.map(as_document), [{"key": row[0], "tokens": row} for row in rows]
    # Best fit has many right answers, so take the rows, once they prove to hold every piece whole.
    found = Counter(
        tuple(row["tokens"][row["segments"] == segment].tolist())
        for row in packed
        for segment in range(1, row["segments"].max() + 1)
    )
    assert found == Counter(
        tuple(sample["tokens"][at : at + length])
        for sample in model
        for at in range(0, len(sample["tokens"]), length)
    )
    return packed.map(as_document), [as_document(row) for row in packed]


LINKS = [value for name, value in list(globals().items()) if name.startswith("link_")]


def chain(draw, folder):
    model = draw(documents)
    data = sr.Dataset(model)
    for link in draw(st.lists(st.sampled_from(LINKS), max_size=5)):
        after, expected = link(draw, data, model, folder)
        assert [plain(sample) for sample in after] == expected
        if any(sample["tokens"] for sample in expected):
            data, model = after, expected
    return data, model


def check_a_run(draw, folder):
    chains = {name: chain(draw, folder) for name in draw(st.sampled_from([[None], ["a", "b"]]))}
    sources = {name: data for name, (data, _) in chains.items()}
    data = sources[None] if None in sources else sr.Mix(sources, weights={"a": 2, "b": 1})
    shuffle = draw(st.sampled_from([False, True, "blocks"]))
    options = {"global_batch_size": draw(st.integers(1, 9)), "shuffle": shuffle}
    whole, _ = play(data, 12, **options)
    head, state = play(data, draw(st.integers(0, 12)), ranks=draw(st.integers(1, 4)), **options)
    assert head + play(data, 12, ranks=draw(st.integers(1, 4)), state=state, **options)[0] == whole
    for name, (_, model) in chains.items():
        ids = [row.id for row in whole if row.source == name]
        assert values(whole, name) == [model[i] for i in ids]
        counts = np.bincount(ids, minlength=len(model))
        assert counts.max() - counts.min() <= 1


@seeded(30)
@given(st.data())
def test_a_chain_is_its_list_and_resumes_anywhere(tmp_path, data):
    check_a_run(data.draw, tmp_path)


@pytest.mark.slow
@seeded(300)
@given(st.data())
def test_many_more_chains(tmp_path, data):
    check_a_run(data.draw, tmp_path)
