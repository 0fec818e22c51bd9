"""A run across real machines: a server without data, sites that keep theirs, and a link that carries bytes."""

#: The file in a deployed run's folder that says which kit serves it.
KIT_NOTE = "deployment.json"
