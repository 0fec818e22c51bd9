"""What a run tells: the log, the progress bar, metrics.jsonl and TensorBoard."""
