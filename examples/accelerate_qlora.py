"""QLoRA on several devices. Each line of a text file is one training example.

    accelerate launch --num_processes 2 examples/accelerate_qlora.py notes.txt adapter/

Add `--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP` before the script's
name to shard the quantized weights too.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import safeq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    # Made first: it joins the process group and picks this process's device.
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        logging_steps=1,
        save_strategy="no",
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
    )
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16,  # FSDP shards only floating-point parameters
    )
    model = AutoModelForCausalLM.from_pretrained(
        options.model,
        quantization_config=quantization,
        dtype=torch.bfloat16,
        device_map={"": arguments.device},
    )
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

    report = safeq.patch(model)
    if arguments.process_index == 0:
        print(report)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = options.text.read_text(encoding="utf-8-sig").splitlines()
    examples = [tokenizer(line, truncation=True, max_length=256) for line in lines if line.strip()]
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, arguments, collator, train_dataset=examples)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
