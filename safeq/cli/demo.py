"""`safeq demo`: teach a quantized model a short text, with stock peft beside safeq."""

import copy
import importlib.resources
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from tqdm import tqdm

from safeq import backends
from safeq.backends import cpu
from safeq.errors import CheckpointError
from safeq.loading.settings import best_dtype
from safeq.patching import patch, unpatch

Batch = dict[str, torch.Tensor]

BATCH_SIZE = 3
LEARNING_RATE = 1e-3
TIMED_ROUNDS = 7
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

    print(f"\n{patch(model)}\n\nBefore fine-tuning:")
    _answer(model, tokenizer, passages)
    print(flush=True)
    with backends.record() as launched:
        losses = _train(model, batches)
        print("\nAfter fine-tuning:")
        _answer(model, tokenizer, passages)
    print(flush=True)

    # Stock gets a copy, since generating on some CPUs makes it rewrite the weights, lossily.
    stock = copy.deepcopy(model)
    unpatch(stock)
    logits, stock_logits = (_logits(each, batches[0]) for each in (model, stock))
    distance = (logits - stock_logits).norm() / stock_logits.norm()
    timed = [batches[index % steps] for index in range(TIMED_ROUNDS)]
    step = _time_in_turns(
        "Timing steps", [_trainer(each, 0.0)[0] for each in (model, stock)], timed
    )
    token = _time_in_turns(
        "Timing tokens", [_generator(each, tokenizer) for each in (model, stock)], timed
    )

    print(f"\nLoss        {losses[0]:.2f} at the first step, {losses[-1]:.2f} at the last")
    print(f"Distance    {distance:.1e} from stock's logits (relative L2)")
    print(f"Step time   {_compare(*step)}")
    print(f"Token time  {_compare(*(seconds / TIMED_TOKENS for seconds in token))}")
    print(f"Kernels     {_kernels(launched)}")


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


def _encode(tokenizer: Any, passages: list[str], device: torch.device) -> Batch:
    texts = [passage + tokenizer.eos_token for passage in passages]
    tokens = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(device)
    ids, mask = tokens.input_ids, tokens.attention_mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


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
        prompt = tokenizer(f"{question}\nAnswer:", return_tensors="pt").to(model.device)
        tokens = _generate(model, tokenizer, prompt.input_ids, max_new_tokens=ANSWER_TOKENS)
        answer = tokenizer.decode(tokens, skip_special_tokens=True)
        print(f"  {question}\n  Answer: {' '.join(answer.split())}", flush=True)


def _logits(model: Any, batch: Batch) -> torch.Tensor:
    """For the batch's real tokens, without dropout."""
    # On inputs that need no gradient, stock's CPU path would repack the weights in place, lossily.
    embeddings = model.get_input_embeddings()(batch["input_ids"]).requires_grad_()
    logits = model.eval()(inputs_embeds=embeddings, attention_mask=batch["attention_mask"]).logits
    return logits.detach()[batch["attention_mask"].bool()].float()
