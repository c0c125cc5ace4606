"""`safeq demo`: teach a quantized model a short text, with stock peft beside safeq."""

import copy
import importlib.resources
import random
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from tqdm import tqdm

from safeq import backends
from safeq.backends import cpu
from safeq.cli.peak_memory import added_memory
from safeq.errors import CheckpointError
from safeq.loading.settings import best_dtype
from safeq.merging.model import merge
from safeq.patching import patch, unpatch

Batch = dict[str, torch.Tensor]

SYSTEM_PROMPT = (
    "You answer questions about safeq, a library for fine-tuning quantized language models. "
    "Answer in one or two sentences, and name the function or the command to use.\n\n"
)
BATCH_SIZE = 4
LEARNING_RATE = 5e-4
TIMED_ROUNDS = 5
TIMED_TOKENS = 6  # in each round
QUESTIONS_ASKED = 2
ANSWER_TOKENS = 28


def run(name: str, quant: str, steps: int) -> None:
    torch.manual_seed(0)
    text = importlib.resources.files("safeq.cli").joinpath("demo.txt").read_text("utf-8")
    passages = text.strip().split("\n\n")
    print(f"Loading {name} in {quant}", flush=True)
    model, tokenizer = _load(name, quant)
    draw = random.Random(0)
    batches = [
        _encode(tokenizer, draw.sample(passages, BATCH_SIZE), model.device) for _ in range(steps)
    ]

    report = patch(model)
    print("\nBefore fine-tuning:")
    _answer(model, tokenizer, passages)
    print(flush=True)
    with backends.record() as launched:
        losses = _train(model, batches)
        print("\nAfter fine-tuning:")
        _answer(model, tokenizer, passages)
    print(f"\n{report}\n", flush=True)

    # Stock gets copies, since generating on some CPUs makes it rewrite the weights, lossily.
    stock = _stock_copy(model)
    logits, stock_logits = (_outputs(each, batches[0])[0] for each in (model, stock))
    distance = (logits - stock_logits).norm() / stock_logits.norm()
    timed = [batches[index % steps] for index in range(TIMED_ROUNDS)]
    trainers = [_trainer(each, 0.0)[0] for each in (model, stock)]
    step = _time_in_turns("Timing steps", trainers, timed)
    memory = [added_memory(partial(each, timed[0]), model.device) for each in trainers]
    token = _time_in_turns(
        "Timing tokens", [_generator(each, tokenizer) for each in (model, stock)], timed
    )
    del stock, trainers

    print(f"\nLoss        {losses[0]:.2f} at the first step, {losses[-1]:.2f} at the last")
    print(f"Distance    {distance:.1e} from stock's logits (relative L2)")
    print(f"Step time   {_compare(*step)}")
    print(f"Step memory {memory[0]:.2f} GiB with safeq, {memory[1]:.2f} GiB with stock")
    print(f"Token time  {_compare(*(seconds / TIMED_TOKENS for seconds in token))}")
    print(f"Kernels     {_kernels(launched)}", flush=True)
    _merge_both_ways(model, tokenizer, passages, quant)


def _stock_copy(model: Any) -> Any:
    stock = copy.deepcopy(model)
    unpatch(stock)
    return stock


def _merge_both_ways(model: Any, tokenizer: Any, passages: list[str], quant: str) -> None:
    batch = _encode(tokenizer, passages, model.device)
    print(
        f"\nWith its adapter, the model's loss on all answers is {_outputs(model, batch)[1]:.2f}."
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*rounding errors")  # peft's, for each layer
        by_stock = _stock_copy(model).merge_and_unload()
    for name, merged in [("stock", by_stock), ("safeq", merge(model, quantized=True))]:
        print(f"\nMerged into {quant} by {name}, its loss is {_outputs(merged, batch)[1]:.2f}:")
        _answer(merged, tokenizer, passages)


def _load(name: str, quant: str) -> tuple[Any, Any]:
    device, dtype = "cpu", torch.float32  # many CPUs only emulate 16-bit products
    if torch.cuda.is_available():
        device, dtype = "cuda:0", best_dtype("cuda:0")
    quantization = transformers.BitsAndBytesConfig(load_in_8bit=True)
    if quant != "int8":
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quant,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            device_map={"": device},
            quantization_config=quantization,
            use_kernels=False,  # on a GPU, transformers would download them, or fail offline
        )
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise CheckpointError(f"cannot load {name} as a causal language model: {reason}") from error
    # Where its files are missing, transformers may build a tokenizer with no vocabulary.
    if tokenizer.eos_token is None or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise CheckpointError(
            f"{name} lacks a tokenizer with a vocabulary and an end-of-text token"
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora), tokenizer


def _prompt(passage: str) -> str:
    question = passage.partition("\n")[0]
    return f"{SYSTEM_PROMPT}{question}\nAnswer:"


def _encode(tokenizer: Any, passages: list[str], device: torch.device) -> Batch:
    """As a trainer would: a system prompt in every row, padding, and labels on the answers."""
    texts = [SYSTEM_PROMPT + passage + tokenizer.eos_token for passage in passages]
    tokens = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(device)
    ids, mask = tokens.input_ids, tokens.attention_mask
    labels = ids.masked_fill(mask == 0, -100)
    for row, passage in zip(labels, passages, strict=True):
        row[: len(tokenizer(_prompt(passage)).input_ids)] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _trainer(model: Any, rate: float) -> tuple[Callable[[Batch], float], torch.optim.Optimizer]:
    """A function that takes one step and gives its loss, and the optimizer that it uses."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    model.train()

    def step(batch: Batch) -> float:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # also waits for the GPU

    return step, optimizer


def _train(model: Any, batches: list[Batch]) -> list[float]:
    step, optimizer = _trainer(model, LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    losses = []
    progress = tqdm(batches, desc="Fine-tuning", unit="step")
    for batch in progress:
        losses.append(step(batch))
        schedule.step()
        progress.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    return losses


def _generate(model: Any, tokenizer: Any, prompt: torch.Tensor, **lengths: int) -> list[int]:
    tokens = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        pad_token_id=tokenizer.pad_token_id,
        **lengths,
    )
    return tokens[0, prompt.shape[1] :].tolist()


def _generator(model: Any, tokenizer: Any) -> Callable[[Batch], list[int]]:
    """Its prompt is a single token, so that every pass of the model costs the same."""
    model.eval()
    lengths = {"min_new_tokens": TIMED_TOKENS, "max_new_tokens": TIMED_TOKENS}
    return lambda batch: _generate(model, tokenizer, batch["input_ids"][:1, :1], **lengths)


def _time_in_turns(
    title: str, jobs: Sequence[Callable[[Batch], object]], batches: list[Batch]
) -> list[float]:
    """Each job's median seconds. They take turns, so that a busy machine slows them alike."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for batch in tqdm(batches, desc=title, unit="round"):
        for job, own in zip(jobs, seconds, strict=True):
            start = time.perf_counter()
            job(batch)
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in seconds]


def _compare(ours: float, stock: float) -> str:
    return f"{ours * 1e3:.1f} ms with safeq, {stock * 1e3:.1f} ms with stock ({stock / ours:.2f}x)"


def _kernels(launched: list[tuple[str, str]]) -> str:
    names: dict[str, list[str]] = {}
    for kernel, backend in sorted(set(launched)):
        where = f"cpu ({cpu.instruction_set()})" if backend == "cpu" else backend
        names.setdefault(where, []).append(kernel)
    return "; ".join(f"{', '.join(kernels)} on {where}" for where, kernels in names.items())


def _answer(model: Any, tokenizer: Any, passages: list[str]) -> None:
    model.eval()
    for passage in passages[:QUESTIONS_ASKED]:
        question = passage.partition("\n")[0]
        prompt = tokenizer(_prompt(passage), return_tensors="pt").to(model.device)
        tokens = _generate(model, tokenizer, prompt.input_ids, max_new_tokens=ANSWER_TOKENS)
        answer = tokenizer.decode(tokens, skip_special_tokens=True)
        print(f"  {question}\n  Answer: {' '.join(answer.split())}", flush=True)


def _outputs(model: Any, batch: Batch) -> tuple[torch.Tensor, float]:
    """The logits of the batch's real tokens and its loss, without dropout."""
    # On inputs that need no gradient, stock's CPU path would repack the weights in place, lossily.
    embeddings = model.get_input_embeddings()(batch["input_ids"]).requires_grad_()
    mask, labels = batch["attention_mask"], batch["labels"]
    outputs = model.eval()(inputs_embeds=embeddings, attention_mask=mask, labels=labels)
    return outputs.logits.detach()[mask.bool()].float(), outputs.loss.item()
