"""The loss without the logits equals stock's, with every head and every way to ask for it."""

import copy
import threading

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import send_to_device
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import safeq
from safeq.backends.device import DeviceProfile
from safeq.fuse import cross_entropy, formula
from tests.builders import TINY_SIZES, VOCABULARY, exact_weight, quantized_layer, with_lora
from tests.fuse.heads import (
    HEADS,
    LENGTHS,
    assert_as_exact,
    assert_same,
    batch_for,
    chunked_loss_of,
    counts_of,
    gradients,
    loss_and_gradients,
    pair,
    patched,
    small_chunks,  # noqa: F401
    trained,
)
from tests.memory.counting import CountingMeter, metered


def exactly(model, batch):
    """transformers would round float64 logits to float32."""
    model = copy.deepcopy(model).to("cpu", torch.float64)
    model.zero_grad()
    inputs = {name: tensor.cpu() for name, tensor in batch.items()}
    labels = inputs.pop("labels")
    loss = F.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    loss.backward()
    return [loss, *gradients(model)]


def notes(model):
    return "\n".join(chunked_loss_of(model).describe())


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("head", HEADS)
def test_it_is_as_exact_as_stock(device, head, precision):
    if precision != "float32" and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("needs bfloat16")
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    stock, model = pair(device, head, torch.float32 if precision == "autocast" else dtype)
    batch, results = batch_for(device), []
    for each in model, stock:
        with torch.autocast(device.type, torch.bfloat16, precision == "autocast"):
            loss = each(**batch).loss
        loss.backward()
        results.append([loss, *gradients(each)])
    assert [each.dtype for each in results[0]] == [each.dtype for each in results[1]]
    assert_as_exact(*results, exactly(stock, batch), dtype)
    assert f"in 1 call: {sum(LENGTHS) - 10} of {2 * LENGTHS[0]} positions" in notes(model)


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
@pytest.mark.parametrize("adapted", [False, True])
def test_a_quantized_head(device, kind, adapted):
    config = transformers.LlamaConfig(**TINY_SIZES | dict(num_hidden_layers=1))
    dense = transformers.LlamaForCausalLM(config).to(device)
    model, shape = copy.deepcopy(dense), (VOCABULARY, config.hidden_size)
    model.lm_head = quantized_layer(kind, device, shape=shape, dtype=torch.float32)
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = kind != "int8", kind == "int8"
    dense.lm_head.weight.data = exact_weight(model.lm_head).float()
    twins = []
    for each in dense, model:
        torch.manual_seed(0)
        twins.append(with_lora(each, target_modules=["v_proj", *["lm_head"] * adapted]))

    def job(each):
        outputs = each(**batch_for(device))
        outputs.loss.backward()
        return [outputs.loss, outputs.logits * 1, *gradients(each)]

    assert_same(job, twins[0], patched(twins[1]), read=1)


@pytest.mark.parametrize("head", ["frozen", "saved", "adapted", "capped"])
def test_float16_with_a_loss_scale(device, head):
    """So many items that gradients underflow without the scale."""
    (stock, model), batch, results = pair(device, head), batch_for(device), []
    for each in model, stock:
        with torch.autocast(device.type, torch.float16):
            loss = each(**batch, num_items_in_batch=53 * 2**18).loss * 2**18
        (loss * 1024).backward()
        results.append([loss, *(gradient / 1024 for gradient in gradients(each))])
    assert_as_exact(*results, exactly(stock, batch), torch.float16)
    assert counts_of(model).losses == 1


@pytest.mark.parametrize("shape", [(700, 9, 5), (9, 700, 5), (5, 9, 700), (0, 9, 700)])
def test_a_cpu_without_16_bit_matmuls_takes_float32_slices(shape, monkeypatch):
    slow = DeviceProfile(torch.device("cpu"), "cpu", fast_16_bit_matmul=False)
    monkeypatch.setattr(formula, "profile_of", lambda _: slow)
    monkeypatch.setattr(formula, "CPU_CHUNK", 1)
    (rows, inputs, outputs), results = shape, []
    *operands, dy = (
        torch.randn(size).bfloat16()
        for size in ((rows, inputs), (outputs, inputs), (outputs,), (rows, outputs))
    )
    for function, dtype in (F.linear, torch.float64), (formula.linear, torch.bfloat16):
        leaves = [each.to(dtype).requires_grad_() for each in operands]
        y = function(*leaves)
        results.append([y, *torch.autograd.grad(y, leaves, dy.to(dtype))])
    assert "InFloat32" in y.grad_fn.name()
    for exact, found in zip(*results, strict=True):
        torch.testing.assert_close(found, exact.bfloat16())


def shifted(batch):
    return dict(shift_labels=batch["labels"].roll(3, 1).contiguous())


OPTIONS = {
    "a count": lambda batch: dict(num_items_in_batch=77),
    "a tensor's count": lambda batch: dict(num_items_in_batch=torch.tensor(77)),
    "shifted labels": shifted,
    "another ignore_index": lambda b: dict(ignore_index=7, labels=b["labels"].clamp(min=7)),
    "no label": lambda batch: dict(labels=torch.full_like(batch["labels"], -100)),
    "no label in a count": lambda b: dict(labels=b["labels"] * 0 - 100, num_items_in_batch=0),
    "logits to keep": lambda b: dict(logits_to_keep=35, labels=b["labels"][:, -35:]),
}


@pytest.mark.parametrize("head", ["frozen", "saved"])
@pytest.mark.parametrize("option", OPTIONS)
def test_the_arguments_of_transformers_loss(device, head, option):
    batch = batch_for(device)
    batch |= OPTIONS[option](batch)
    assert_same(lambda each: loss_and_gradients(each, batch), *pair(device, head))


def test_a_label_beyond_the_vocabulary_raises():
    batch = batch_for("cpu")
    batch["labels"][0, 9] = VOCABULARY
    model = pair("cpu")[1]
    with pytest.raises(IndexError, match="out of bounds"):
        model(**batch)
    assert "forward" not in vars(model.get_output_embeddings())
    assert model(**batch_for("cpu")).loss.isfinite() and counts_of(model).losses == 1


def test_a_tuple_and_the_routers_loss(device):
    sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    config = transformers.Qwen3MoeConfig(**TINY_SIZES, **sizes, router_aux_loss_coef=0.5)
    config._experts_implementation = "eager"
    stock = transformers.Qwen3MoeForCausalLM(config).to(device)

    def job(each):
        loss, aux, *_ = each(**batch_for(device), output_router_logits=True, return_dict=False)
        loss.backward()
        return [loss, aux, *gradients(each)]

    assert_same(job, stock, patched(copy.deepcopy(stock)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("head", ["frozen", "saved", "capped"])
def test_evaluation(device, head, mode):
    def job(each):
        with mode():
            outputs = each.eval()(**batch_for(device))
        assert not (outputs.loss.requires_grad or outputs.logits.requires_grad)
        return [outputs.loss, outputs.logits[:, -1], outputs.logits.flatten(0, 1) + 1]

    assert_same(job, *pair(device, head), read=1)


@pytest.mark.parametrize("head", ["frozen", "saved", "capped"])
def test_other_ways_to_take_gradients(device, head):
    def job(each):
        loss, parameters = each(**batch_for(device)).loss, trained(each)
        (3 * loss).backward(retain_graph=True)
        again = torch.autograd.grad(loss, parameters, retain_graph=True)
        factors = torch.tensor([1.0, -2.0], device=device)
        batched = torch.autograd.grad(
            loss, parameters[-1], factors, retain_graph=True, is_grads_batched=True
        )
        first = torch.autograd.grad(loss, parameters, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), parameters)
        return [*gradients(each), *again, *batched, *first, *second]

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same(job, *pair(device, head), read=head == "capped")  # by tanh's backward pass


def test_a_hook_on_a_trained_weight_runs_once(device):
    def job(each):
        seen = []
        each.lm_head.weight.register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
        return [*loss_and_gradients(each, batch_for(device)), *seen]

    assert_same(job, *pair(device, "tied"))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


# What code may do to a head's output, and whether the loss can still do without the logits.
EDITS = {
    "nothing": (lambda y: None, True),
    "arithmetic": (lambda y: torch.add(y * 2, other=y.tanh(), alpha=3) - 1, True),
    "in place": (lambda y: y.mul_(2), False),
    "a column": (lambda y: y.index_fill(-1, torch.tensor([1], device=y.device), -9), False),
    "half detached": (lambda y: y + y.data, False),
    "its own gradient": (Reversed.apply, False),
    "a gradient's hook": (lambda y: y.register_hook(lambda dy: dy * 3) and None, True),
    "noise": (lambda y: F.dropout(y, 0.3), False),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_a_hook_or_the_model_does_to_the_heads_output(device, edit):
    change, is_chunked = EDITS[edit]
    stock, model = pair(device)
    for each in stock, model:
        each.get_output_embeddings().register_forward_hook(lambda _, x, y: change(y))
    assert_same(lambda m: loss_and_gradients(m, batch_for(device)), stock, model, losses=is_chunked)
    assert ("needs the logits" in notes(model)) != is_chunked


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_head_under_a_checkpoint(device, reentrant):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=reentrant)

    stock, model = pair(device)
    for each in stock, model:
        each.get_base_model().lm_head = Checkpointed(each.get_output_embeddings())
    assert_same(lambda each: loss_and_gradients(each, batch_for(device)), stock, model, losses=0)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.filterwarnings("ignore:.*non-full backward hook")
def test_a_backward_hook_on_the_head(device, full):
    def job(each):
        head, seen = each.get_output_embeddings(), []
        register = head.register_full_backward_hook if full else head.register_backward_hook
        register(lambda _, dx, dy: seen.extend(dy))
        return [*loss_and_gradients(each, batch_for(device)), *seen]

    assert_same(job, *pair(device), losses=0)


def test_a_head_that_accelerate_offloads(device):
    stock, model = pair(device)
    hook = AlignDevicesHook(device, offload=True, io_same_device=True)
    add_hook_to_module(model.get_output_embeddings(), hook)

    def job(each):
        outputs = each(**batch_for(device))
        outputs.loss.backward()
        return [outputs.loss, outputs.logits * 1, *gradients(each)]

    assert_same(job, stock, model, read=1)
    assert model.get_output_embeddings().weight.is_meta


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("returns", [False, True])
def test_a_head_on_another_card(on_card, returns):
    device, models = on_card("T4"), pair(on_card("T4"), "saved")
    for each in models:
        hook = AlignDevicesHook(on_card("A100"), io_same_device=returns)
        add_hook_to_module(each.get_output_embeddings().modules_to_save["default"], hook)

    def job(each):
        outputs = send_to_device(each(**batch_for(device)), device)
        outputs.loss.backward()
        return [outputs.loss, outputs.logits * 1, *gradients(each)]

    assert_same(job, *models, read=1)


def test_a_loss_function_of_the_users_gets_real_logits(device):
    def loss_function(logits, labels, **_):
        assert type(logits) is torch.Tensor
        return logits.square().mean()

    stock, model = pair(device)
    stock.get_base_model().loss_function = model.get_base_model().loss_function = loss_function
    assert_same(lambda each: loss_and_gradients(each, batch_for(device)), stock, model, losses=0)
    assert "loss_function of its own" in notes(model)


def test_calls_that_get_ordinary_logits(device):
    model, batch = pair(device, "saved")[1], batch_for(device)
    assert type(model(input_ids=batch["input_ids"]).logits) is torch.Tensor
    short = {name: tensor[:, :12] for name, tensor in batch.items()}
    assert type(model(**short).logits) is torch.Tensor and "less memory" in notes(model)
    safeq.patch(model, fuse=False)
    assert type(model(**batch).logits) is torch.Tensor


@pytest.mark.gpu
def test_logits_that_fit_in_one_chunk_cost_a_gpu_no_wait(device, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK", 2**26)
    model = pair(device)[1]
    assert type(model(**batch_for(device)).logits) is torch.Tensor and "one chunk" in notes(model)


def test_a_call_from_another_thread_meanwhile():
    (stock, model), batch, found = pair("cpu"), batch_for("cpu"), []

    def call_meanwhile(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: found.append(model(**batch)))
        thread.start()
        thread.join()

    hook = model.get_base_model().model.norm.register_forward_hook(call_meanwhile)
    assert_same(lambda each: loss_and_gradients(each, batch), stock, model)
    assert type(found[0].logits) is torch.Tensor


def test_memory_does_not_grow_with_the_vocabulary(device, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK", 2**15)
    peaks = []
    for size in 2**10, 2**13:
        config = transformers.LlamaConfig(**TINY_SIZES | dict(vocab_size=size))
        model = patched(with_lora(transformers.LlamaForCausalLM(config).to(device)))
        with metered(CountingMeter()) as meter:
            losses = [loss_and_gradients(model, batch_for(device))[0]]
            held = meter.used
            losses.append(loss_and_gradients(model, batch_for(device))[0])
            assert meter.used - held < 2048  # a loss that is kept holds no activations
        peaks.append(meter.peak)
    assert peaks[1] - peaks[0] < 2 * LENGTHS[0] * 2**10  # the logits would add 28 times that


def test_a_head_that_bypasses_its_linear_layer_is_reported(device):
    stock = with_lora(
        pair(device, "tied")[0], target_modules=["v_proj"], trainable_token_indices=[9]
    )
    model = patched(copy.deepcopy(stock))
    assert_same(lambda each: loss_and_gradients(each, batch_for(device)), stock, model, losses=0)
    assert "does not call its linear layer" in "".join(chunked_loss_of(model).describe())
