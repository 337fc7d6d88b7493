"""torch.compile(backend="ferrule"), held against eager PyTorch."""

import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points

import manual
import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from torch import nn
from torch_support import Residual, check, compiled, only_piece

import ferrule
import ferrule.torch
from ferrule.torch import _internals

pytestmark = pytest.mark.filterwarnings("error:.*go back from Ferrule")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(50, 32), nn.Linear(32, 96), nn.LayerNorm(32)

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.embed(ids) + self.embed(torch.arange(length))
        q, k, v = self.qkv(x).view(batch, length, 3, 4, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return F.gelu(self.norm(x + mixed.transpose(1, 2).reshape(batch * length, 32).view_as(x)))


def tokens(batch, length):
    return torch.randint(50, (batch, length)), torch.arange(length) < torch.randint(1, length, (batch, 1))


@torch.library.custom_op("ferrule_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def test_the_entry_point_is_the_one_that_the_wheel_declares():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    (found,) = entry_points(group="torch_dynamo_backends", name="ferrule")
    assert declared == {"ferrule": found.value}
    assert "ferrule" in torch.compiler.list_backends()


# ---- Answers ----


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network_is_one_piece(layout, graphs):
    model = Residual().to(memory_format=layout)
    fast = compiled(model)
    for _ in range(2):
        check(fast, model, torch.randn(2, 8, 9, 7).to(memory_format=layout))
    piece = only_piece(graphs)
    assert (piece["runs"], piece["loads"]) == (2, 1)
    assert [segment["backend"] for segment in piece["sessions"][0]["segments"]] == ["cpu"]


@pytest.mark.parametrize(("dynamic", "exports"), [(True, 1), (None, 2)])
def test_new_sizes_export_nothing(dynamic, exports, graphs):
    model = Attention()
    fast = compiled(model, dynamic)
    with torch.inference_mode():
        for batch, length in (2, 7), (3, 9), (5, 3), (2, 40), (4, 4), (7, 11):
            check(fast, model, *tokens(batch, length))
    assert len(graphs()) == exports
    (piece,) = graphs()[-1]["pieces"]
    assert graphs()[-1]["refusals"] == []
    assert piece["loads"] == len(piece["sessions"][0]["segments"]) == 1


def test_arithmetic_on_sizes_is_pythons(graphs):
    def model(x, n):
        rows = x.shape[0]
        return x[: rows // 2] * ((3 - rows) // 2) + n, x.sum(0) / rows**0.5, rows * 2

    fast = compiled(model, True)
    for rows, n in (6, 4), (9, 5), (12, -7):
        check(fast, model, torch.randn(rows, 5), n)
    assert [len(graph["pieces"]) for graph in graphs()] == [1]


@pytest.mark.parametrize(("shown", "hidden"), [(0.0, -torch.inf), (True, False)])
def test_attention_gives_zeros_for_a_hidden_row_but_keeps_a_nan(shown, hidden, graphs):
    fast, mask = compiled(F.scaled_dot_product_attention), torch.full((4, 4), shown)
    queries, keys, values = (torch.randn(1, 3, 4, 8) for _ in range(3))
    check(fast, F.scaled_dot_product_attention, queries, keys, values, mask)
    mask[1] = hidden
    check(fast, F.scaled_dot_product_attention, queries, keys, values, mask)
    mask[1] = shown
    queries[0, 0, 2, 5] = keys[0, 1, 3, 0] = torch.nan
    expected = F.scaled_dot_product_attention(queries, keys, values, mask)
    torch.testing.assert_close(fast(queries, keys, values, mask), expected, equal_nan=True)
    (session,) = only_piece(graphs)["sessions"]
    assert [segment["backend"] for segment in session["segments"]] == ["cpu"]


def cached_attention(queries, keys, values, past_keys, past_values):
    keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
    places = torch.arange(keys.shape[2])
    seen = places <= places[past_keys.shape[2] :, None]
    return F.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True), keys, values


def test_attention_over_a_cache_that_grows(graphs):
    fast, past = compiled(cached_attention, True), [torch.randn(2, 2, 61, 16) for _ in "kv"]
    for count in 3, 5, 1, 1, 1:
        new = [torch.randn(2, heads, count, 16) for heads in (6, 2, 2)]
        check(fast, cached_attention, *new, *past)
        past = cached_attention(*new, *past)[1:]
    assert all(piece["runs"] for graph in graphs() for piece in graph["pieces"])


def test_causal_attention(graphs):
    def attend(queries, keys, values):
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=True)

    fast = compiled(attend, True)
    for queries, keys in (7, 9), (70, 70), (9, 5):
        check(fast, attend, *(torch.randn(2, 3, count, 16) for count in (queries, keys, keys)))
    assert only_piece(graphs)["runs"] == 3


def test_mixed_types_and_constants(graphs):
    def model(x, n):
        return x * n + torch.tensor([1.0, 2.0, 3.0]), n / 2, (x > 0) & (n < 3), x.sum(), x.argmax(1)

    check(compiled(model), model, torch.randn(4, 3), torch.randint(-5, 5, (4, 3)))
    only_piece(graphs)


def test_splits_and_adaptive_pooling_stay_in_one_piece(graphs):
    def model(x):
        (a, b, c), (d, e), rest = x.exp().chunk(3, 1), x.split([2, 4], -1), x.split(4, 2)[-1]
        return a * b + c, d.sum() + e, sum(rest.unbind(1)), F.adaptive_avg_pool2d(x, (3, 2))

    check(compiled(model), model, torch.randn(2, 6, 6))
    only_piece(graphs)


def test_threads_share_a_compiled_model():
    model = Residual()
    fast, inputs = compiled(model), torch.randn(16, 1, 8, 6, 6).unbind()
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(lambda x: check(fast, model, x)), inputs))


# ---- Memory ----


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tensors_are_not_copied(layout, monkeypatch):
    seen, run = [], ferrule.InferenceSession.run

    def spy(session, names, feed):
        seen[:] = *feed.values(), *(outputs := run(session, names, feed))
        return outputs

    monkeypatch.setattr(ferrule.InferenceSession, "run", spy)
    x = torch.randn(2, 8, 5, 5).to(memory_format=layout)
    y = compiled(nn.Conv2d(8, 8, 1))(x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    assert all(array.flags.c_contiguous for array in seen)
    assert x.untyped_storage().resizable()


def test_views_and_mutations_behave_as_in_pytorch():
    def model(x, counter):
        counter.add_(1)
        y = x.exp()
        return y, y.t()[1:], x[:, ::2], (y.t() + counter).sum(0)

    x, counter = torch.randn(4, 6)[:, 1:], torch.zeros(())
    got = compiled(model)(x, counter)
    torch.testing.assert_close(got, model(x, torch.zeros(())), check_stride=True)
    assert counter == 1
    got[0].zero_()
    assert not got[1].any()
    assert got[2].data_ptr() == x.data_ptr()


# ---- What stays in PyTorch ----


@pytest.mark.parametrize(
    ("foreign", "op", "reason"),
    [
        (twice, "ferrule_tests.twice", "no translation"),
        (lambda x: x + torch.rand_like(x), "aten.rand_like", "random generator"),
        (lambda x: torch.fft.fft(x).real, "aten._fft_r2c", "torch.complex64"),
        (lambda x: (x.bfloat16() * 3).float(), "aten.mul", "torch.bfloat16"),
        (lambda x: F.interpolate(x[None, None], 4, mode="bicubic", antialias=True)[0, 0], "aten._upsample", "numbers"),
        (torch.atan, "aten.atan", "cpu refuses its Atan"),
    ],
)
def test_the_rest_stays_in_pytorch_with_its_reason(foreign, op, reason, graphs):
    def model(x):
        early = (x @ x.t()).t()
        return (foreign(early).t().reshape(-1) * early.reshape(-1)).tanh()

    fast, x = compiled(model, exclude_ops="Atan"), torch.randint(-2, 3, (4, 6)) / 4
    torch.manual_seed(1)
    got = fast(x)
    torch.manual_seed(1)
    torch.testing.assert_close(got, model(x))
    (graph,) = graphs()
    assert [piece["runs"] for piece in graph["pieces"]] == [1, 1]
    assert any(each["op"].startswith(op) and reason in each["reason"] for each in graph["refusals"])
    assert all(text in ferrule.torch.summary() for text in (op, reason, __file__))


def test_random_draws_keep_their_order_when_only_the_first_waits_for_a_piece(graphs):
    def model(x):
        return torch.bernoulli(x.sigmoid()) + torch.rand(x.shape)

    fast, x = compiled(model), torch.randn(50)
    torch.manual_seed(1)
    got = fast(x)
    torch.manual_seed(1)
    torch.testing.assert_close(got, model(x))
    assert len(graphs()[0]["pieces"]) == 2


def test_sizes_that_depend_on_data(graphs):
    def model(x):
        return x[x.sum(1) > 0].exp().sum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(model)
        for x in torch.randn(6, 3), -torch.ones(6, 3), torch.ones(6, 3):
            check(fast, model, x)
    assert "contents" in graphs()[0]["refusals"][0]["reason"]


@pytest.fixture
def translate_sin_as(monkeypatch):
    registry = _internals._registry.__wrapped__()
    monkeypatch.setattr(_internals, "_registry", lambda: registry)
    del registry.functions["aten::sin"]
    return lambda function: registry.register_op(torch.ops.aten.sin.default, function)


def sine(x):
    return (x + 1).sin() * (2 * len(x))


def test_a_translation_that_fails_costs_one_node(translate_sin_as, graphs):
    def broken(x):
        raise NotImplementedError("not today")

    translate_sin_as(broken)
    check(compiled(sine, True), sine, torch.randn(5))
    (graph,) = graphs()
    assert [(each["op"], each["reason"].endswith("not today")) for each in graph["refusals"]] == [
        ("aten.sin.default", True)
    ]
    assert graph["converted_nodes"] == 2


def test_a_wrong_translation_never_reaches_the_caller(translate_sin_as):
    translate_sin_as(lambda x: _internals.opset18.Cos(x))
    fast = compiled(sine)
    with pytest.warns(UserWarning, match="off PyTorch's"):
        check(fast, sine, torch.randn(5))
    check(fast, sine, torch.randn(5))
    assert "back in PyTorch" in ferrule.torch.summary()


def test_a_warm_up_with_zeros_does_not_vouch_for_a_translation(translate_sin_as):
    def model(x, mask):
        return x.sin() * mask

    translate_sin_as(lambda x: _internals.opset18.Tanh(x))
    fast = compiled(model)
    check(fast, model, torch.zeros(5), torch.zeros(5, dtype=torch.bool))
    check(fast, model, torch.randn(5), torch.zeros(5, dtype=torch.bool))
    with pytest.warns(UserWarning, match="off PyTorch's"):
        check(fast, model, torch.randn(5), torch.arange(5) > 0)


def test_unusual_numbers_after_an_ordinary_first_call():
    unary = torch.log1p, torch.expm1, torch.erfc, torch.special.erfcx, torch.special.log_ndtr, F.logsigmoid, torch.sign
    binary = torch.logaddexp, torch.logaddexp2, torch.remainder, torch.floor_divide, torch.heaviside, torch.xlogy
    binary += (lambda x, _: x.logit(1e-3),)

    def model(x, y, n):
        quotients = [torch.div(a, b, rounding_mode=mode) for a, b in [(x, y), (n, 3)] for mode in ("floor", "trunc")]
        return [f(x) for f in unary] + [f(x, y) for f in binary] + quotients + [torch.stack([x, y]).logcumsumexp(0)]

    values = torch.tensor([0, 1e-9, -1e-9, 0.1, 1, 6, -7, 30, -30, 100, -120, torch.inf, -torch.inf, torch.nan])
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    fast, n = compiled(model), torch.arange(-50, 50)
    fast(torch.rand_like(x) + 1, torch.rand_like(y) + 1, n)
    inputs = x, y, n * (2**40 + 1)
    torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-30, equal_nan=True)


def test_other_sizes_and_values_after_a_warm_up_with_zeros():
    def model(x):
        row, ids = x[0, 0, 0], torch.arange(x.shape[3]) % 2
        shrunk = F.interpolate(x, size=(1, 4), mode="bilinear"), F.interpolate(x, size=(3, 1), mode="bicubic")
        mean = row.scatter_reduce(0, ids, row + row, "mean")
        return *shrunk, mean, x.roll(11, 2), x.roll(-11, 3), F.avg_pool2d(x, 2, divisor_override=3)

    fast = compiled(model, True)
    check(fast, model, torch.zeros(1, 2, 12, 16))
    check(fast, model, torch.randn(1, 2, 5, 6))


def test_a_beta_of_zero_hides_the_addend(graphs):
    def model(addend, x):
        batched = torch.baddbmm(addend, x, x, beta=0, alpha=0.5), torch.addbmm(addend, x, x, beta=0)
        row = addend[0], x[0], x[0, 0]
        return *batched, torch.addmm(addend, x[0], x[1], beta=0), torch.addmv(*row, beta=0), torch.baddbmm(x, x, x)

    fast, x = compiled(model), torch.randn(2, 3, 3)
    check(fast, model, torch.randn(3, 3), x)
    check(fast, model, torch.full((3, 3), torch.nan), x)
    assert {each["op"] for each in graphs()[0]["refusals"]} == {"aten.addbmm.default", "aten.addmv.default"}


def test_a_roll_within_fixed_sizes_is_taken(graphs):
    def model(x):
        return x.roll((2, -3), (0, 1)) + x.roll(5)

    check(compiled(model), model, torch.randn(4, 3))
    only_piece(graphs)


@pytest.mark.parametrize("index", [5, -1])
@pytest.mark.parametrize(
    "model",
    [
        lambda ids, table: F.embedding(ids, table),
        lambda ids, table: table.index_select(0, ids),
        lambda ids, table: table.gather(0, ids[:, None]),
        lambda ids, table: table.scatter(0, ids[:, None], 7.0),
        lambda ids, table: table.scatter_add(0, ids[:, None], table[:2, :1]),
    ],
    ids=["embedding", "index_select", "gather", "scatter", "scatter_add"],
)
def test_a_bad_input_gets_pytorchs_error_and_changes_nothing(model, index, graphs):
    fast, table = compiled(model), torch.randn(5, 3)
    for _ in range(2):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            fast(torch.tensor([1, index]), table)
        check(fast, model, torch.tensor([1, 4]), table)
    assert only_piece(graphs)["failure"] is None


def test_a_call_that_needs_gradients_gets_them():
    model, x = nn.Linear(3, 1), torch.randn(1, 3)
    with torch.enable_grad(), pytest.warns(UserWarning, match="inference_mode"):
        compiled(model)(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, x)
    assert "gradients are needed" in ferrule.torch.summary()


# ---- Options ----


def test_options_reach_the_sessions(graphs):
    check(compiled(sine, backends=["reference"]), sine, torch.randn(5))
    assert only_piece(graphs)["sessions"][0]["segments"][0]["backend"] == "reference"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thraeds": 1}, "threads"),
        ({"freezing": "no"}, "True or False"),
        ({"padding": "zero"}, "does not apply"),
        ({"outputs": ["y"]}, "does not apply"),
        ({"device": "cpu:9"}, "cpu:9"),
        ({"require_full": True}, "ferrule_tests.twice"),
    ],
)
def test_options_that_cannot_be_met_are_errors(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(lambda x: twice(x) + 1, **options)(torch.randn(3))


@pytest.mark.parametrize("page", manual.pages_needing("torch"), ids=lambda page: page.name)
def test_the_manuals_examples(page, tmp_path):
    manual.run_page(page, tmp_path, "torch")
