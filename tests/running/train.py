"""`train.py MODEL`: a QLoRA script that knows nothing of safeq. It saves its adapter by rank."""

import sys

import accelerate
import peft
import torch
import transformers

accelerator = accelerate.Accelerator(cpu=True)
torch.manual_seed(0)
quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], quantization_config=quantization, device_map={"": "cpu"}
)
model = peft.prepare_model_for_kbit_training(
    model, gradient_checkpointing_kwargs={"use_reentrant": False}
)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))

torch.manual_seed(accelerator.process_index)
ids = torch.randint(3, 100, (2, 12))
for _ in range(3):
    accelerator.backward(model(ids, labels=ids, use_cache=False).loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.unwrap_model(model).save_pretrained(f"adapter{accelerator.process_index}")
accelerator.end_training()
