"""NVIDIA FLARE as a pipe for bytes: its provisioning makes the kits, and its communicator carries the messages.

FLARE's jobs, admin console and cells are left out. So nothing here can receive code, pass a message from one site to
another, or rebuild an object from what a peer has sent.
"""

from easyfl_ext.errors import import_extra

import_extra("nvflare", "deploy")
