"""Frozen weights in fp8: the layer, the call for a user's model, and --weight-dtype fp8."""

import copy
import io
import json
from functools import partial

import pytest
import torch
from harness import DEVICE, needs_kernels
from helpers import (
    AMPERE,
    count_in_process,
    make_run,
    needs_fp8_weights,
    planner,
    python,
    train_in_process,
)
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import trainspeed
from trainspeed import Config, InputError
from trainspeed.accelerate import float8_weights
from trainspeed.accelerate.float8_weights import FrozenFloat8Linear, quantize_frozen_weights
from trainspeed.gpus import plausibility, specs

pytestmark = needs_fp8_weights
peft, transformers = map(pytest.importorskip, ["peft", "transformers"])

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Rounding both operands to three bits of mantissa gives a relative error of about 3.7%.
FP8_ERROR = 0.05
FLOAT8_MAX = torch.finfo(torch.float8_e4m3fn).max
LLAMA = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 528, "num_hidden_layers": 2}
FAMILIES = {
    "llama": LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "gpt2": {"vocab_size": 512, "n_embd": 512, "n_inner": 528, "n_layer": 2, "n_head": 4},
}
# Llama's keys and values are too narrow.
QUANTIZED_LAYERS = {"llama": 10, "gpt2": 8}


def row_errors(actual, expected):
    return (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


@needs_kernels
@pytest.mark.parametrize("shape", [(64, 128), (80, 144), (16, 272)])
def test_the_kernel_transposes_any_shape(shape):
    from trainspeed.accelerate.transposition import transposed

    matrix = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
    assert torch.equal(transposed(matrix), matrix.T)
    assert torch.equal(transposed(matrix.T), matrix)


def quantized_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, FrozenFloat8Linear)]


def peft_model(kind="llama", **lora_options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **FAMILIES[kind], use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    options = {"r": 4, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False}
    lora = peft.LoraConfig(fan_in_fan_out=kind == "gpt2", **options | lora_options)
    return peft.get_peft_model(model, lora).eval()


def loss_and_gradient(model, device="cpu"):
    tokens = torch.arange(18, device=device).view(2, 9)
    loss = model(input_ids=tokens, labels=tokens).loss
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return loss.item(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_row_has_the_precision_of_fp8_whatever_its_size(dtype, device):
    torch.manual_seed(0)
    plain = nn.Linear(512, 528, bias=False, device=device, dtype=dtype)
    layer = FrozenFloat8Linear(plain.weight, None)
    sizes = torch.logspace(-3, 3, 7, device=device).view(7, 1, 1)
    input = (sizes * torch.randn(7, 3, 512, device=device)).to(dtype).requires_grad_()
    grad_output = (sizes * torch.randn(7, 3, 528, device=device)).to(dtype)

    output, expected = layer(input), plain(input)
    assert output.dtype == dtype and 0.02 < row_errors(output, expected).max() < FP8_ERROR
    gradients = [torch.autograd.grad(each, input, grad_output)[0] for each in (output, expected)]
    assert row_errors(*gradients).max() < FP8_ERROR


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_scale_is_the_same_before_and_after_its_maximum_is_rounded(dtype, device):
    powers = torch.tensor([2.0**exponent for exponent in range(-20, 7)], device=device)
    # These steps include FLOAT8_MAX itself, and the ties of rounding to either 16-bit dtype.
    near_limit = FLOAT8_MAX + torch.arange(-256, 257, device=device) / 64
    maxima = torch.outer(powers, near_limit)
    maxima = torch.cat([maxima, maxima.nextafter(2 * maxima)])

    scales = float8_weights._scale_for(maxima, dtype)
    rounded = maxima.to(dtype)
    assert torch.equal(float8_weights._scale_for(rounded, dtype), scales)
    scaled = rounded.float() / scales
    assert scaled.min() > FLOAT8_MAX / 2 and scaled.max() == FLOAT8_MAX


# On the CPU, the compiler does not fuse the maximum with the cast to fp8, so this could not fail.
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_compiled_rows_are_right_where_their_scale_is_about_to_double(dtype):
    torch.manual_seed(0)
    device = "cuda"
    plain = nn.Linear(512, 528, bias=False, device=device, dtype=dtype)
    layer = FrozenFloat8Linear(plain.weight, None)
    offsets = torch.linspace(-0.01, 0.01, 129, device=device).to(dtype).view(-1, 1)
    rows = torch.randn(len(offsets), 512, device=device, dtype=dtype) / 4
    rows[:, 0] = FLOAT8_MAX / 256

    # The compiler does not round this sum to 16 bits before it takes each row's maximum.
    def run(layer):
        return layer(rows + offsets)

    torch.compiler.reset()
    output = torch.compile(run, fullgraph=True)(layer)
    assert row_errors(output, run(plain)).max() < FP8_ERROR


def test_zeros_stay_zeros_and_an_overflow_stays_visible_to_loss_scaling():
    layer = FrozenFloat8Linear(torch.randn(512, 512), nn.Parameter(torch.ones(512)))
    input = torch.zeros(2, 512)
    input[1, 0] = torch.inf
    zeros, overflowed = layer(input)
    assert (zeros == 1).all() and not overflowed.isfinite().any()


def test_autocast_and_casts_change_only_the_dtype_of_the_result():
    layer = FrozenFloat8Linear(torch.randn(512, 512), None)
    input = torch.randn(3, 512).bfloat16()
    expected = layer(input.float()).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(input.float()), expected)
    assert torch.equal(layer.bfloat16()(input), expected)
    assert layer.float8_weight.nbytes == 512 * 512


@pytest.mark.parametrize("rows", [1, 7])
def test_the_operands_have_the_layouts_that_a_gpu_requires(rows):
    # PyTorch checks these layouts for a fake CUDA tensor too, but not on the CPU.
    with FakeTensorMode(), torch.no_grad():
        layer = FrozenFloat8Linear(torch.empty(512, 528, device="cuda").t(), None)
        assert layer(torch.empty(512, rows, device="cuda").t()).shape == (rows, 528)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_peft_model_keeps_its_loss_and_gradients_up_to_fp8(kind, device):
    original = peft_model(kind)
    model = quantize_frozen_weights(copy.deepcopy(original))
    names = quantized_names(model)
    assert len(names) == QUANTIZED_LAYERS[kind] and not any("lm_head" in name for name in names)
    assert model.get_nb_trainable_parameters() == original.get_nb_trainable_parameters()

    loss, gradient = loss_and_gradient(model.to(device), device)
    expected_loss, expected_gradient = loss_and_gradient(original.to(device), device)
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert 0.01 < row_errors(gradient, expected_gradient) < 0.2


def test_adapters_are_saved_as_usual_and_merging_is_refused(tmp_path):
    model = quantize_frozen_weights(peft_model())
    expected = loss_and_gradient(model)[0]
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="cannot be merged into fp8 weights"):
            model.merge_and_unload(safe_merge=safe_merge)
    assert loss_and_gradient(model)[0] == expected

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    other = quantize_frozen_weights(peft_model(init_lora_weights=True))
    other.load_adapter(tmp_path, "default", is_trainable=True)
    assert loss_and_gradient(other)[0] == expected

    whole = io.BytesIO()
    torch.save(model, whole)
    whole.seek(0)
    assert loss_and_gradient(torch.load(whole, weights_only=False))[0] == expected


def test_only_frozen_layers_that_nothing_reads_are_quantized():
    model = peft_model(target_modules=["q_proj"], use_dora=True, r=512)
    model.base_model.model.model.layers[0].mlp.up_proj.requires_grad_(True)
    model.base_model.model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)
    names = {name.rpartition(".")[2] for name in quantized_names(quantize_frozen_weights(model))}
    assert names == {"o_proj", "gate_proj", "down_proj"}
    with pytest.raises(InputError, match="Add the adapters first"):
        quantize_frozen_weights(nn.Sequential(nn.Linear(512, 512)))


@pytest.mark.slow
def test_the_manuals_dotted_names_need_only_import_trainspeed():
    pytest.importorskip("torchao")
    process = python(
        "import trainspeed\n"
        "assert callable(trainspeed.accelerate.float8.to_float8)\n"
        "assert callable(trainspeed.accelerate.float8_weights.quantize_frozen_weights)"
    )
    assert process.wait() == 0


def test_code_that_computes_with_the_weight_fails():
    layer = FrozenFloat8Linear(torch.randn(512, 512), None)
    with pytest.raises(RuntimeError):
        nn.functional.linear(torch.ones(2, 512), layer.weight)


@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_it_computes_the_same_and_keeps_no_copy_of_a_weight(checkpointing, device):
    model = quantize_frozen_weights(peft_model()).train().to(device)
    expected_loss, expected_gradient = loss_and_gradient(model, device)
    trainspeed.accelerate(model, checkpointing=checkpointing)
    trainspeed.accelerate.compile_blocks(model)
    torch._dynamo.utils.counters.clear()
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    copies = []

    def note_copy(tensor):
        is_copy = tensor.untyped_storage().data_ptr() not in weights
        if is_copy and tensor.nbytes >= 512 * 512:
            copies.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note_copy, lambda tensor: tensor):
        loss, gradient = loss_and_gradient(model, device)
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    assert not copies
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert row_errors(gradient, expected_gradient) < 0.2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [*FAMILIES, "Llama_8B"])
def test_the_benchmark_trains_it_and_counts_it_as_the_same_model(kind, device, tmp_path):
    options = {"input_size": 8, "lora": 4}
    if kind in FAMILIES:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **FAMILIES[kind]}))
        name = tmp_path
    else:
        name = kind
        options["set"] = {"layers": 2, "width": 512, "inner_width": 528, "heads": 8}
    count = partial(count_in_process, name, **options)
    fp8, bf16 = count(weight_dtype="fp8"), count(weight_dtype="bf16")
    for field in ("params", "trainable_params", "macs", "flops_per_sample", "unknown_operations"):
        assert getattr(fp8, field) == getattr(bf16, field), field
    assert fp8.weight_dtype == "fp8"
    if kind in FAMILIES:
        options |= {"device": device, "weight_dtype": "fp8", "checkpointing": True}
        trainer = train_in_process(name, **options)
        assert trainer.proof.trained_share == 1
        assert len(quantized_names(trainer.step.model)) == QUANTIZED_LAYERS[kind]


def test_a_gpu_without_fp8_is_refused_and_mfu_uses_the_fp8_peak():
    with pytest.raises(InputError, match="needs an NVIDIA Ada or newer GPU"):
        config = Config("Llama_8B", lora=8, weight_dtype="fp8")
        planner(AMPERE, "Llama_8B", weight_dtype="fp8").decide(config)
    h100 = specs.lookup("NVIDIA H100 80GB HBM3")
    bf16, fp8 = (
        plausibility.peak_share(make_run(weight_dtype=dtype), h100, "bf16")
        for dtype in ("bf16", "fp8")
    )
    assert bf16 == pytest.approx(2 * fp8, rel=0.01)


def test_fit_offers_it_before_nf4_only_on_a_gpu_that_has_it(shipped):
    gpus = ["4090", "RTX 4080", "RTX A4000", "RX 9070 XT", "RTX 4060"]
    fit = partial(trainspeed.estimate, "Llama_8B", lora=16, fit=True, db=shipped)
    estimates = [fit(on=gpu)[0] for gpu in gpus]
    assert [each.weight_dtype for each in estimates] == ["bf16", "fp8", "nf4", "nf4", "nf4"]
    assert "quantize_frozen_weights(model)" in estimates[1].code
    assert "no_fp8_runs" in estimates[1].caveats
