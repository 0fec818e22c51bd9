"""Seconds a round for easyfl_ext, a plain PyTorch loop and the peers. No peer imports easyfl_ext."""
