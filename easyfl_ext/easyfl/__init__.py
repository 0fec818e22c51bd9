"""Names that exist for the sake of programs written for EasyFL."""
