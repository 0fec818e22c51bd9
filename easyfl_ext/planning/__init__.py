"""From a config to the objects of a run, checked against each other. Nothing is written yet."""
