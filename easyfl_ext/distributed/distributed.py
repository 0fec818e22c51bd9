"""EasyFL's name for the default device."""

CPU = "cpu"
