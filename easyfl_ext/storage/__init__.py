"""What outlasts a turn or a process: saved attributes, checkpoints and the run folder."""
