"""Single layers: their cases, and the check and timing of each contender."""
