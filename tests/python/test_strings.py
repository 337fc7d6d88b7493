"""Strings: across the binding, and in the operators that match, count, normalise and convert them."""

import pickle
import re

import numpy as np
import pytest
from onnx import TensorProto
from single_op import MICROSOFT, single_model
from support import make_model, node, open_session, run_ferrule, run_onnxruntime

import ferrule

TEXTS = ["", "a", "The cat;  sat,on the MAT.", "naïve café 12 ñ", ";;x;", "日本語 text", "a_b abab aab"]


def strings(values):
    return np.array(values, object)


def results(op, *inputs, **keywords):
    return [each.tolist() for each in run_ferrule(*single_model(op, inputs, **keywords))]


def assert_as_onnxruntime(op, *inputs, **keywords):
    expected = run_onnxruntime(*single_model(op, inputs, **keywords))
    assert results(op, *inputs, **keywords) == [each.tolist() for each in expected]


def words(count, seed=0):
    """Of every length from 0 to 12, with many repeats and near misses."""
    rng = np.random.default_rng(seed)
    return strings(["".join(rng.choice(list("abÉ"), rng.integers(13), p=[0.8, 0.1, 0.1])) for _ in range(count)])


def test_strings_cross_the_binding_in_any_form():
    class Text(str):
        __slots__ = ()

    session = open_session(make_model([node("Identity", "x", "y")], {"x": (np.dtype(object), None)}, "y"))
    grid = strings([["", "a\0b", "é"], ["\udcff", Text("t"), "日本"]])
    forms = [grid, grid.T, grid[:, ::2], grid[:0], grid[:1], strings("one"), pickle.loads(pickle.dumps(grid[0]))]
    for form in [*forms, np.array(["ab", "é"])]:
        [got] = session.run(None, {"x": form})
        assert (got.dtype, got.shape, got.tolist()) == (np.dtype(object), form.shape, form.tolist())
    assert session.run(None, {"x": strings([b"\xff", "a"])})[0].tolist() == ["\udcff", "a"]
    for item, message in [(None, "None"), (3, "type int"), ("\ud800", "not valid Unicode")]:
        with pytest.raises(ferrule.InvalidArgumentError, match=message):
            session.run(None, {"x": strings(["a", item])})


@pytest.mark.parametrize("ordered", [0, 1])
def test_unique_of_more_values_than_its_first_table_holds(ordered):
    numbers = np.random.default_rng(0).integers(-2000, 2000, 6000)
    for values in (numbers, words(3000) + strings([str(each % 9) for each in numbers[:3000]])):
        assert_as_onnxruntime("Unique", values, outputs=4, sorted=ordered)


@pytest.mark.parametrize("kind", ["strings", "int64s"])
@pytest.mark.parametrize(("shortest", "longest", "skipped"), [(1, 1, 2), (1, 3, 0), (2, 2, 1), (2, 3, 3)])
def test_tf_idf(kind, shortest, longest, skipped):
    rng = np.random.default_rng(1)
    tokens = np.unique(words(12)) if kind == "strings" else np.array([0, -1, 7, 2**32, 2**32 + 7, 2**62])
    grams = [np.unique(rng.integers(len(tokens) - 1, size=(4**length, length)), axis=0) for length in (1, 2, 3)]
    count = sum(map(len, grams))
    assert_as_onnxruntime(
        "TfIdfVectorizer",
        rng.choice(tokens, (3, 200)),
        mode="TF",
        ngram_counts=[0, grams[0].size, grams[0].size + grams[1].size],
        ngram_indexes=rng.permutation(count).tolist(),
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=skipped,
        **{f"pool_{kind}": tokens[np.concatenate([each.ravel() for each in grams])].tolist()},
    )


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("sensitive", [0, 1])
def test_normalizer(action, sensitive):
    given, stop = [*words(200), "@AZ[`az{", "AAA", "ȺȾ", "x\udcffÉ"], ["aaa", "É", "aaaaaaaaa", "aé"]
    compared, changed = str if sensitive else str.lower, {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}[action]
    expected = [changed(word) for word in given if compared(word) not in map(compared, stop)]
    settings = {"stopwords": stop, "case_change_action": action, "is_case_sensitive": sensitive}
    assert results("StringNormalizer", strings(given), **settings) == [expected]


def test_concat_broadcasts():
    heads, tails = words(300)[None], words(3, seed=1)[:, None]
    assert results("StringConcat", heads, tails) == [(heads + tails).tolist()]


@pytest.mark.parametrize("pattern", ["(a|aa)*b", "(a*)*É?", "(?:a|b)+?", "a*?(ab)?.{0,3}", "a?(ab)?"])
def test_full_match_on_texts_that_defeat_backtracking(pattern):
    texts = [*words(100), *("a" * 3000 + end for end in ["", "b", "!", "ÉÉÉÉ"])]
    assert_as_onnxruntime("RegexFullMatch", strings(texts), pattern=pattern)


def test_a_back_reference_is_refused():
    with pytest.raises(ferrule.Error, match=re.escape("pattern '(a)")):
        results("RegexFullMatch", strings(["aa"]), pattern=r"(a)\1")


@pytest.mark.parametrize(
    "cutting",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": r"\pL*", "mincharnum": 3},
        {"tokenexp": "a|ab|abab"},
        {"tokenexp": "."},
        {"tokenexp": "never"},
        {"separators": [" ", ";", r"\.", ","]},
        {"separators": [r"\s+|;"], "mincharnum": 2},
        {"separators": [""]},
    ],
    ids=str,
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokenizer(cutting, mark):
    settings = {"domain": MICROSOFT, "mark": mark, "pad_value": "#", "mincharnum": 1} | cutting
    assert_as_onnxruntime("Tokenizer", strings(TEXTS), **settings)
    assert_as_onnxruntime("Tokenizer", strings(TEXTS[1:]).reshape(3, 2), **settings)


def test_tokenizer_refuses_bad_input():
    settings = {"domain": MICROSOFT, "mark": 0, "pad_value": "#", "mincharnum": 1}
    with pytest.raises(ferrule.Error, match="text 1 is not valid UTF-8"):
        results("Tokenizer", strings(["a", b"\xc3"]), tokenexp="a", **settings)
    with pytest.raises(ferrule.Error, match="'separators' or 'tokenexp'"):
        results("Tokenizer", strings(["a"]), **settings)


def test_numbers_to_and_from_text():
    rng = np.random.default_rng(0)
    texts = [f"{each:.{i % 18}f}" for i, each in enumerate(rng.standard_normal(500) * 1e3)]
    texts += ["-0", "5.", ".5", "-.25", "1e3", " 7 ", "+2", "999999999999999", "9007199254740993"]
    [got] = run_ferrule(*single_model("Cast", [strings(texts)], to=TensorProto.DOUBLE))
    assert got.tobytes() == np.array([float(text) for text in texts]).tobytes()
    for text in ["", "-", ".", "1.2.3", "1-"]:
        with pytest.raises(ferrule.Error, match="is not a number"):
            results("Cast", strings([text]), to=TensorProto.FLOAT)
    for dtype, code in [(np.int64, TensorProto.INT64), (np.uint64, TensorProto.UINT64), (np.int8, TensorProto.INT8)]:
        numbers = np.array([np.iinfo(dtype).min, 0, 9, 10, np.iinfo(dtype).max], dtype)
        assert results("Cast", numbers, to=TensorProto.STRING) == [list(map(str, numbers))]
        assert results("Cast", strings(list(map(str, numbers))), to=code) == [numbers.tolist()]
