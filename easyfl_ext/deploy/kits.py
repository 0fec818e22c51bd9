"""A kit is the folder that one party runs from: who it is, where the server is, its certificates and its stores."""

import logging
import re
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TypeVar, cast

import yaml

from easyfl_ext.config import option
from easyfl_ext.config.checking import check_values, defaults_of, schema_of
from easyfl_ext.config.sources import Source, read_source
from easyfl_ext.deploy.identity import Identity
from easyfl_ext.errors import ConfigError, StorageError, first_line, import_extra, suggest
from easyfl_ext.storage.files import PRIVATE, holding, write_atomically, writing

try:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec, rsa
except ImportError:
    import_extra("cryptography", "deploy")
    raise

logger = logging.getLogger(__name__)
SERVER, AUTHORITY = "server", "authority"
#: The root outlives many of the parties' certificates, so they can renew one by one.
PARTY_DAYS, ROOT_DAYS = 360, 3650
#: An authority from an earlier release has an RSA key.
Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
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
        subject = _read_certificate(self.certificate).subject
        return "".join(str(part.value) for part in subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME))

    @property
    def expiry(self) -> datetime:
        return min(_read_certificate(path).not_valid_after_utc for path in (self.certificate, self.root))

    @property
    def identity(self) -> Identity:
        return Identity(self.key, self.certificate, self.root, tuple(read_settings(Address, self.settings).sites))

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
    if not root.exists():
        _issue("federation", root_key, root, None)
    certificate = _read_certificate(root)
    if certificate.not_valid_after_utc < datetime.now(timezone.utc) + NOTICE:
        raise ConfigError(f"{root} is at the end of its life. Delete {authority}, and run this again with --renew.")
    try:
        key = serialization.load_pem_private_key(root_key.read_bytes(), password=None)
        if not isinstance(key, Key) or key.public_key() != certificate.public_key():
            raise ValueError(f"it is not the key of {_ROOT}")
    except (OSError, ValueError, TypeError) as error:
        raise StorageError(f"{root_key} cannot be read ({first_line(error)}). Restore it from a copy.") from None
    for name, kit in kits.items():
        _issue(name, kit.key, kit.certificate, (certificate, key))


def _issue(name: str, key_file: Path, certificate_file: Path, issuer: tuple[x509.Certificate, Key] | None) -> None:
    """Write a new key and its certificate, with the issuer's beside them. Without an issuer, they are a root's."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    if issuer:
        # A site may have the root's name, and TLS would then take its certificate for a root.
        subject = x509.Name([*subject, x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "federation")])
    issuer_name, signer = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer_name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # A day early, for a party whose clock is behind.
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=PARTY_DAYS if issuer else ROOT_DAYS))
        .add_extension(x509.BasicConstraints(ca=not issuer, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .sign(signer, hashes.SHA256())
    )
    pem, folder = serialization.Encoding.PEM, key_file.parent
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if issuer:
        write_atomically(folder / _ROOT, issuer[0].public_bytes(pem))
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_atomically(key_file, secret, mode=PRIVATE)
    # Last, since it marks the kit or the authority as made.
    write_atomically(certificate_file, certificate.public_bytes(pem))


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise StorageError(f"{path} is missing or damaged. Restore it from a copy.") from None
