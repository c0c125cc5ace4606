"""Steps of real trainers, on batches that are padded and repeat their prompts."""
