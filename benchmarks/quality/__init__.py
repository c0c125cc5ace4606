"""What an approximation costs a real model: SmolLM2, fine-tuned on Python's reference manual."""
