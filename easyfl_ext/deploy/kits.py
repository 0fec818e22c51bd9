"""A kit is the folder that one party runs from: who it is, where the server is, its certificates and its stores."""

import logging
import re
import tempfile
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TypeVar, cast

import yaml
from nvflare.fuel.f3.cellnet.identity import get_cert_common_name
from nvflare.fuel.f3.drivers.driver_params import DriverParams
from nvflare.lighter.constants import CtxKey
from nvflare.lighter.entity import Participant, Project
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provisioner import Provisioner
from nvflare.lighter.utils import load_crt, load_private_key_file, serialize_cert, serialize_pri_key

from easyfl_ext.config import option
from easyfl_ext.config.checking import check_values, defaults_of, schema_of
from easyfl_ext.config.sources import Source, read_source
from easyfl_ext.deploy.identity import Identity
from easyfl_ext.errors import ConfigError, StorageError, first_line, suggest
from easyfl_ext.storage.files import holding, write_atomically, writing

logger = logging.getLogger(__name__)
SERVER, AUTHORITY = "server", "authority"
#: FLARE gives each party's certificate 360 days. The root outlives many of those, so parties can renew one by one.
ROOT_DAYS = 3650
NOTICE = timedelta(days=30)
_ROOT, _ROOT_KEY = "rootCA.pem", "rootCA.key"
_RENEW = "Run easyfl-ext deploy init --renew where the kits were made, and copy this kit's new certificates/ here."


@dataclass
class Address:
    """Sites connect to `host`. The server listens on `listen`, by default every interface, or loopback for loopback."""

    host: str = ""
    port: int = option(8002, at_least=0, at_most=65535)
    listen: str = ""
    #: A site's kit from an earlier release lists none.
    sites: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.host:
            raise ConfigError("host is missing. Give the name or address at which the sites reach the server.")
        for key, host in (("host", self.host), ("listen", self.listen)):
            if not re.fullmatch(r"[\w.-]*|([0-9a-fA-F]*:){2}[\w:.%]*", host):
                raise ConfigError(f"{key} must be a bare name or address, not '{host}'. The port has its own key.")

    @property
    def interface(self) -> str:
        is_loopback = re.fullmatch(r"localhost|127\.[\d.]+|::1", self.host)
        return self.listen or (self.host if is_loopback else "")


@dataclass
class Plan(Address):
    """The file that `deploy init` reads."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.sites:
            raise ConfigError("sites is missing. List the sites' names, as in sites: [north, south].")
        # A name is also a folder's, and some file systems ignore case.
        counts = Counter(name.lower() for name in (*self.sites, SERVER, AUTHORITY))
        for name in self.sites:
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
                raise ConfigError(
                    f"'{name}' cannot name a site. Use up to 64 ASCII letters and digits, with - or _ between them."
                )
            if counts[name.lower()] > 1:
                raise ConfigError(f"The name '{name}' is taken: sites differ, and none is {SERVER} or {AUTHORITY}.")


Settings = TypeVar("Settings", bound=Address)


def read_settings(kind: type[Settings], source: Source) -> Settings:
    schema, unknown = schema_of(cast(type, kind)), list[str]()
    given = read_source(source, schema)
    try:
        values = check_values(defaults_of(schema) | given, schema, unknown)
        if unknown:
            raise ConfigError(f"There is no key '{unknown[0]}'. {suggest(unknown[0], schema)}")
        return kind(**values)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}" if isinstance(source, str | Path) else str(error)) from None


class Kit:
    """Its certificate says whose it is. It can be moved."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.settings, self.certificates = self.path / "kit.yaml", self.path / "certificates"
        self.runs, self.log = self.path / "runs", self.path / "site.log"
        self.root, self.certificate, self.key = (self.certificates / name for name in (_ROOT, "own.crt", "own.key"))

    @property
    def name(self) -> str:
        return _read_certificate(self.certificate)[0]

    @property
    def expiry(self) -> datetime:
        return min(_read_certificate(path)[1] for path in (self.certificate, self.root))

    @property
    def identity(self) -> Identity:
        return Identity(self.key, self.certificate, self.root, tuple(read_settings(Address, self.settings).sites))

    def credentials(self) -> dict[str, str]:
        """As FLARE's drivers take them."""
        role = "server" if self.name == SERVER else "client"
        files = {DriverParams.CA_CERT.value: self.root, f"{role}_cert": self.certificate, f"{role}_key": self.key}
        return {key: str(path) for key, path in files.items()}

    def check(self, as_server: bool) -> None:
        for path in (self.settings, self.root, self.certificate, self.key):
            if not path.is_file():
                raise ConfigError(
                    f"{self.path} is not a kit: it has no {path.relative_to(self.path)}. "
                    "Give one of the folders that easyfl-ext deploy init has made."
                )
        if as_server != (self.name == SERVER):
            raise ConfigError(
                f"{self.path} is the kit of '{self.name}'. Use easyfl-ext deploy {'site' if as_server else 'server'}."
            )
        left = self.expiry - datetime.now(timezone.utc)
        if left < timedelta(0):
            raise ConfigError(f"The certificate in {self.path} expired on {self.expiry:%Y-%m-%d}. {_RENEW}")
        if left < NOTICE:
            logger.warning("This kit's certificate expires on %s. %s", f"{self.expiry:%Y-%m-%d}", _RENEW)

    def locked(self) -> AbstractContextManager[None]:
        return holding(self.path, f"Another process is using the kit {self.path}. Stop it first.")


def make_kits(plan: Plan, folder: Path, renew: bool = False) -> dict[str, Kit]:
    """Make the kits that are missing, and give all the plan's address. Stores are never touched."""
    kits = {name: Kit(folder / name) for name in (SERVER, *plan.sites)}
    authority = folder / AUTHORITY
    wanted = [name for name, kit in kits.items() if renew or not kit.certificate.exists()]
    if 0 < len(wanted) < len(kits) and not (authority / _ROOT).exists():
        raise ConfigError(
            f"{authority} is gone, so no certificate can be added to these kits. "
            "Put it back, or give every kit a certificate from a new authority with --renew."
        )
    if wanted:
        _certify({name: kits[name] for name in wanted}, authority)
    for name, kit in kits.items():
        settings = asdict(plan) if name == SERVER else {"host": plan.host, "port": plan.port, "sites": plan.sites}
        write_atomically(kit.settings, yaml.safe_dump(settings, sort_keys=False).encode())
    return kits


def _certify(kits: dict[str, Kit], authority: Path) -> None:
    root, root_key = authority / _ROOT, authority / _ROOT_KEY
    parties = [Participant("client", name, "federation") for name in kits if name != SERVER]
    project = Project("federation", "", [Participant("server", SERVER, "federation"), *parties])
    if root.exists():
        if _read_certificate(root)[1] < datetime.now(timezone.utc) + NOTICE:
            raise ConfigError(f"{root} is at the end of its life. Delete {authority}, and run this again with --renew.")
        try:
            project.serialized_root_cert, project.root_private_key = root.read_bytes(), load_private_key_file(root_key)
        except (OSError, ValueError) as error:
            raise StorageError(f"{root_key} cannot be read ({first_line(error)}). Restore it from a copy.") from None
    with writing(authority):
        authority.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Within the authority's folder, so that no key ever lies in the system's temporary one.
    with writing(authority), tempfile.TemporaryDirectory(dir=authority) as workspace:
        builders = [WorkspaceBuilder(), CertBuilder(ROOT_DAYS)]
        made = Provisioner(workspace, builders).provision(project, logger=logging.getLogger("nvflare.provision"))
        if made.get(CtxKey.BUILD_ERROR):
            raise StorageError(f"FLARE could not make the certificates: {' '.join(made.get_errors())}")
        if not root.exists():
            write_atomically(root_key, serialize_pri_key(made[CtxKey.ROOT_PRI_KEY]), mode=0o600)
            write_atomically(root, serialize_cert(made[CtxKey.ROOT_CERT]))
        for name, kit in kits.items():
            startup = Path(made[CtxKey.CURRENT_PROD_DIR], name, "startup")
            role = "server" if name == SERVER else "client"
            kit.certificates.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(kit.root, root.read_bytes())
            write_atomically(kit.key, (startup / f"{role}.key").read_bytes(), mode=0o600)
            write_atomically(kit.certificate, (startup / f"{role}.crt").read_bytes())


def _read_certificate(path: Path) -> tuple[str, datetime]:
    """Its owner and its last day."""
    try:
        certificate = load_crt(path)
    except (OSError, ValueError):
        raise StorageError(f"{path} is missing or damaged. Restore it from a copy.") from None
    return str(get_cert_common_name(certificate)), certificate.not_valid_after_utc
