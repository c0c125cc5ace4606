"""`safeq demo`: teach a quantized model a short text, with stock peft beside safeq."""

import importlib.resources
import random
import statistics
import time
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from tqdm import tqdm

from safeq import backends
from safeq.errors import CheckpointError
from safeq.patching import patch, unpatch

Batch = dict[str, torch.Tensor]

BATCH_SIZE = 3
LEARNING_RATE = 1e-3
TIMED_STEPS = 7
QUESTIONS_ASKED = 2
ANSWER_TOKENS = 28


def run(name: str, quant: str, steps: int) -> None:
    torch.manual_seed(0)
    text = importlib.resources.files(__name__).joinpath("text.txt").read_text(encoding="utf-8")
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
        losses, ours = _train(model, batches, "Fine-tuning", LEARNING_RATE)
    print("\nAfter fine-tuning:")
    _answer(model, tokenizer, passages)
    print(flush=True)

    logits = _logits(model, batches[0])
    unpatch(model)
    stock_logits = _logits(model, batches[0])
    _, stock = _train(model, batches[-TIMED_STEPS:], "Timing stock", rate=0.0)

    distance = (logits - stock_logits).norm() / stock_logits.norm()
    used = " and ".join(sorted({backend for _, backend in launched}))
    print(f"\nLoss       {losses[0]:.2f} at the first step, {losses[-1]:.2f} at the last")
    print(f"Distance   {distance:.1e} from stock's logits (relative L2)")
    print(f"Step time  {ours * 1e3:.0f} ms with safeq, {stock * 1e3:.0f} ms with stock")
    print(f"Backend    {used} on {model.device}")


def _load(name: str, quant: str) -> tuple[Any, Any]:
    device, dtype = "cpu", torch.float32  # many CPUs only emulate 16-bit products
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        device, dtype = "cuda:0", torch.bfloat16 if native else torch.float16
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
            name, dtype=dtype, device_map={"": device}, quantization_config=quantization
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


def _train(model: Any, batches: list[Batch], title: str, rate: float) -> tuple[list[float], float]:
    """Each step's loss, and the median seconds of the last steps."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    model.train()
    losses, seconds = [], []
    progress = tqdm(batches, desc=title, unit="step")
    for batch in progress:
        start = time.perf_counter()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())  # also waits for the GPU
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    return losses, statistics.median(seconds[-TIMED_STEPS:])


def _answer(model: Any, tokenizer: Any, passages: list[str]) -> None:
    model.eval()
    for passage in passages[:QUESTIONS_ASKED]:
        question = passage.partition("\n")[0]
        prompt = tokenizer(f"{question}\nAnswer:", return_tensors="pt").to(model.device)
        tokens = model.generate(
            input_ids=prompt.input_ids,
            attention_mask=prompt.attention_mask,
            max_new_tokens=ANSWER_TOKENS,
            do_sample=False,
            pad_token_id=tokenizer.pad_token_id,
        )
        answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        print(f"  {question}\n  Answer: {' '.join(answer.split())}", flush=True)


def _logits(model: Any, batch: Batch) -> torch.Tensor:
    """For the batch's real tokens, without dropout."""
    # On inputs that need no gradient, stock's CPU path would repack the weights in place, lossily.
    embeddings = model.get_input_embeddings()(batch["input_ids"]).requires_grad_()
    logits = model.eval()(inputs_embeds=embeddings, attention_mask=batch["attention_mask"]).logits
    return logits.detach()[batch["attention_mask"].bool()].float()
