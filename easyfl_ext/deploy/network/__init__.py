"""The link between our own kits: gRPC streams of raw bytes, over TLS in which both ends show a certificate.

A site makes three calls, and the server makes none. `attend` lasts as long as the connection, and brings the server's
status. `take` waits for the next request, and `answer` delivers its answer. A request stays open until it is answered,
so a site that has lost its connection, or its life, only has to take it again.
"""

import os

from easyfl_ext.errors import import_extra

# gRPC reads these from the environment alone. The link words its own errors, finds a host as other programs do, and is
# never used by a forked process, such as a data loader's.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
import_extra("grpc", "deploy")
