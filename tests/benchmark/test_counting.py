"""Checks the FLOP counts of a step against counts done by hand."""

import inspect

import pytest
from helpers import MODELS, count_in_process, make_run

from trainspeed.results.flags import with_plausibility


@pytest.mark.parametrize(
    ("name", "macs", "flops"),
    [
        ("experts", 150_016, 6 * (150_016 - 8 * 512 // 2)),
        ("frozen_trunk", 365_568, 741_376),
        ("fixed_batch", 12_928, 6 * 12_928),
        ("volume", 23_368, 6 * 23_368),
        ("lstm", 50 * 4 * 256 * (64 + 3 * 256) + 2560, None),
    ],
)
def test_ordinary_files(name, macs, flops):
    if name == "experts":
        mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
        if " @ " in inspect.getsource(mixtral.MixtralRotaryEmbedding.forward):
            # Older versions of transformers multiply 8 positions by 8 frequencies in a matmul.
            macs += 8 * 8
            flops += 2 * 8 * 8
    counts = count_in_process(MODELS / f"{name}.py")
    assert counts.macs == macs
    assert counts.flops_per_sample == (flops or 6 * macs)
    assert counts.unknown_operations == []


@pytest.mark.parametrize(
    ("name", "params", "positions", "layers", "width", "length"),
    [
        ("GPT2", 124_439_808, 1024 * 768, 12, 768, 1024),
        ("Llama_1B", 1_235_814_400, 0, 16, 2048, 2048),
    ],
)
def test_language_models_follow_the_usual_formula(name, params, positions, layers, width, length):
    counts = count_in_process(name)
    assert counts.params == counts.trainable_params == params
    assert counts.tokens_per_sample == length
    per_token = 6 * (params - positions) + 6 * layers * width * length
    assert counts.flops_per_sample / length == pytest.approx(per_token, rel=0.002)


def test_lora_needs_no_gradients_for_frozen_weights():
    pytest.importorskip("peft")
    layers, width, length, rank = 12, 768, 1024, 8
    frozen = layers * 12 * width**2 + 50_257 * width
    adapters = layers * rank * 16 * width
    # Attention has two matmuls, of which the causal mask leaves half.
    attention = layers * width * length
    # Nothing before the first block trains, so that block's input needs no gradient, either through
    # the weight or through the adapter.
    by_hand = 2 * length * (2 * frozen + 3 * adapters + 3 * attention - 3 * width**2 - rank * width)
    counts = count_in_process("GPT2", lora=rank)
    assert (counts.trainable_params, counts.flops_per_sample) == (adapters, by_hand)
    assert by_hand / (6 * length * (frozen + attention)) == pytest.approx(2 / 3, abs=0.03)


ATTENTION = """
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint
class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.layer = nn.MultiheadAttention(8, 1, batch_first=True)
        self.register_buffer("seen", torch.ones(8, 8).tril())
    def forward(self, x):
        x = x * self.scale * {factor}
        order = torch.arange(8, device=x.device)
        by_hand = lambda hidden: (x @ x.mT).masked_fill(hidden, -1e9).softmax(-1) @ x
        return ({attention}).flatten(1)
def build(size, num_classes):
    model = Attend()
    model.layer.requires_grad_(False)
    return model
"""


@pytest.mark.parametrize("factor", ["1", "float(x.sum() != 0)"], ids=["on meta", "for real"])
@pytest.mark.parametrize(
    ("attention", "share"),
    [
        ("attend(x, x, x, is_causal=True)", 0.5),
        ("attend(x, x, x, order[:, None] >= order)", 0.5),
        ("attend(x, x, x, torch.full((8, 8), -1e9, device=x.device).triu(1))", 0.5),
        ("by_hand(self.seen == 0)", 0.5),
        ("checkpoint(lambda x: attend(x, x, x, is_causal=True), x, use_reentrant=True)", 0.5),
        ("checkpoint(lambda x: attend(x, x, x, is_causal=True), x, use_reentrant=False)", 0.5),
        ("attend(x, x, x)", 1),
        ("by_hand(order[:, None] == order)", 1),
        ("by_hand((order[:, None] - order).abs() > 1)", 22 / 64),
    ],
)
def test_attention_counts_half_if_it_is_causal_however_it_is_written(
    model_file, attention, share, factor
):
    counts = count_in_process(
        model_file(extra=ATTENTION.format(attention=attention, factor=factor))
    )
    assert (counts.macs, counts.flops_per_sample) == (3 * 2 * 8**3, share * 6 * 3 * 2 * 8**3)


LAYERS = """
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(192, 10)
        self.second = nn.Linear(10, 10)
        self.pair = nn.Bilinear(10, 10, 10)
    def teacher(self, x):
        with torch.no_grad():
            return self.second(x)
    def forward(self, x):
        x = self.first(x.flatten(1))
        return {rest}
def build(size, num_classes):
    return Net()
"""


@pytest.mark.parametrize(
    ("rest", "flops"),
    [
        ("self.second(x)", 600),
        ("checkpoint(self.second, x, use_reentrant=True)", 600),
        ("checkpoint(lambda x: self.second(x).tanh(), x, use_reentrant=False)", 600),
        ("self.second(x) + self.teacher(x)", 800),
        ("self.pair(x, x)", 8000),
    ],
)
def test_only_needed_work_counts(model_file, rest, flops):
    assert (
        count_in_process(model_file(extra=LAYERS.format(rest=rest))).flops_per_sample
        == 6 * 1920 + flops
    )


@pytest.mark.parametrize("trunk", ["self.first(x).detach()", "torch.no_grad()(self.first)(x)"])
def test_a_trunk_that_is_cut_off_counts_as_a_frozen_one(model_file, trunk):
    source = LAYERS.format(rest="self.second(x)").replace(
        "self.first(x.flatten(1))", f"x.flatten(1); x = {trunk}"
    )
    assert count_in_process(model_file(extra=source)).flops_per_sample == 2 * 1920 + 4 * 100


FREEZES_FOR_A_WHILE = """
def train_step(model, x, target, optimizer):
    model.second(model.first(x.flatten(1)).detach()).sum().backward()
    model.second.requires_grad_(False)
    (loss := model(x).sum()).backward()
    model.second.requires_grad_(True)
    return loss
"""


def test_a_layer_that_a_step_freezes_for_a_while_has_no_gradient_then(model_file):
    counts = count_in_process(
        model_file(extra=LAYERS.format(rest="self.second(x)") + FREEZES_FOR_A_WHILE)
    )
    assert counts.flops_per_sample == (2 * 1920 + 4 * 100) + (4 * 1920 + 4 * 100)


def test_an_operator_that_cannot_be_counted_is_named(quick, cli, model_file):
    source = LAYERS.format(rest="torch.fft.fft(x).real")
    result = quick(forward="pass", extra=source)
    assert "undercounted" in result.row["flags"] and "leaves out aten::_fft_" in result.err
    assert "leaves out aten::_fft_" in cli("models", "-m", model_file(extra=source)).err


def test_a_count_that_fails_does_not_stop_the_timing(quick, cli, model_file):
    forward = "assert not torch._C._len_torch_dispatch_stack(), 'do not watch me'"
    source = LAYERS.format(rest=f"(self.check(), x)[1]\n    def check(self):\n        {forward}")
    result = quick(extra=source)
    row = result.row
    assert (row["status"], row["macs"], row["tflops"], row["params"]) == ("ok", None, None, 3050)
    assert "counting FLOPs failed: AssertionError: do not watch me" in result.err
    listing = cli("models", "-m", model_file(extra=source))
    assert "could not be counted: AssertionError: do not watch me" in listing.err


def test_a_model_that_needs_its_own_batch_size_is_counted_at_it(model_file):
    assert count_in_process(model_file(extra=LAYERS.format(rest="x.view(4, 10)"))).macs == 1920


def test_rates_follow_from_the_count():
    fields = {
        "flops_per_sample": 10**12,
        "tokens_per_sample": 1000,
        "price_per_hour": 3.6,
        "batch_size": 10,
    }
    run = make_run(model="GPT2", device="NVIDIA H200", precision="bf16", **fields)
    assert (run.tflops, run.tokens_per_s) == (pytest.approx(100), pytest.approx(100_000))
    assert with_plausibility(run).peak_share == pytest.approx(100 / 989)
    assert run.cost_per_million_tokens == pytest.approx(0.01, rel=0.01)
