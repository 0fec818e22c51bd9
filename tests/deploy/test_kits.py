import os
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path
from unittest.mock import MagicMock

import pytest

pytest.importorskip("cryptography")

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from easyfl_ext import ConfigError, StorageError
from easyfl_ext.cli import main
from easyfl_ext.deploy import kits, processes
from easyfl_ext.deploy.kits import Kit, Plan, make_kits, read_settings


def init(text="host: fl.example.org\nsites: [north, '007']", *flags):
    Path("federation.yaml").write_text(text)
    return main(["deploy", "init", "federation.yaml", *flags])


def keys():
    return {path.parts[1]: path.read_bytes() for path in Path("kits").rglob("*.key")}


def load_crt(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def make_kits_as_flare_did(folder, sites):
    """As 3dd29e9 had FLARE make them: RSA keys in OpenSSL's old form, these extensions, and no list at a site."""
    made, pem, now = {}, serialization.Encoding.PEM, datetime.now(timezone.utc)
    for name in ("federation", "server", *sites):
        key, is_root = rsa.generate_private_key(65537, 2048), name == "federation"
        subject = x509.Name.from_rfc4514_string(f"CN={name}" if is_root else f"O=federation,CN={name}")
        if is_root:
            signer, issuer = key, subject
        last_day = now + timedelta(3650 if is_root else 360)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), now, last_day)
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        builder = builder.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False)
        if is_root:
            builder = builder.add_extension(x509.BasicConstraints(True, None), True)
            builder = builder.add_extension(x509.KeyUsage(True, *[False] * 4, True, True, False, False), True)
        certificate = builder.sign(signer, hashes.SHA256()).public_bytes(pem)
        secret = key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
        if is_root:
            root, files = certificate, {"authority/rootCA.pem": certificate, "authority/rootCA.key": secret}
        else:
            made[name], listed = Kit(folder / name), f"listen: ''\nsites: {sites}\n" if name == "server" else ""
            own = {"rootCA.pem": root, "own.crt": certificate, "own.key": secret}
            files = {f"{name}/certificates/{file}": content for file, content in own.items()}
            files[f"{name}/kit.yaml"] = f"host: 127.0.0.1\nport: 0\n{listed}".encode()
        for file, content in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
    return made


def test_kits_from_flare_get_a_site_its_list_and_a_renewal(capsys):
    north = make_kits_as_flare_did(Path("kits"), ["north"])["north"]
    north.check(as_server=False)
    before, root = keys(), load_crt(north.root)
    assert north.name == "north" and north.identity.members == ()
    assert init() == 0
    assert keys().items() > before.items() and north.identity.members == ("north", "007")
    assert init("host: h\nsites: [north]", "--renew") == 0
    assert keys()["north"] != before["north"] and keys()["authority"] == before["authority"]
    for name in ("server", "north", "007"):
        load_crt(Kit(f"kits/{name}").certificate).verify_directly_issued_by(root)

    shutil.copy(north.key, "kits/authority/rootCA.key")
    assert init("host: h\nsites: [east]") != 0
    assert "it is not the key of rootCA.pem" in capsys.readouterr().err


def test_a_local_link_has_new_keys_and_leaves_none_however_it_ends(tmp_path, monkeypatch):
    def secrets():
        return {text for path in tmp_path.rglob("*") if path.is_file() and b"PRIVATE" in (text := path.read_bytes())}

    make_kits(Plan("127.0.0.1", 0, sites=["north"]), tmp_path)
    left_by_a_kill = secrets()
    monkeypatch.setattr(processes.subprocess, "Popen", MagicMock())
    with pytest.raises(KeyboardInterrupt), processes.local_link(tmp_path, {"north": {"password": "PRIVATE"}}, False):
        assert len(secrets()) == 4 and secrets().isdisjoint(left_by_a_kill)
        raise KeyboardInterrupt
    assert not secrets()


def test_each_kit_holds_its_own_key_alone_and_init_keeps_what_is_there(capsys):
    assert init() == 0
    assert "TCP port 8002 of fl.example.org" in capsys.readouterr().out
    before = keys()
    assert sorted(before) == ["007", "authority", "north", "server"] and len(set(before.values())) == 4
    for path in Path("kits").rglob("*"):
        if path.is_file() and b"PRIVATE KEY" in path.read_bytes():
            assert path.suffix == ".key" and (os.name != "posix" or path.stat().st_mode & 0o077 == 0)
    assert Kit("kits/007").name == "007"
    assert (Kit("kits/north").expiry - datetime.now(timezone.utc)).days == 359

    Path("kits/north/runs").mkdir()
    assert init("host: 192.0.2.7\nport: 443\nsites: [north, east]") == 0
    assert keys().items() > before.items()
    assert read_settings(Plan, "kits/server/kit.yaml") == Plan("192.0.2.7", 443, sites=["north", "east"])

    assert init("host: 192.0.2.7\nsites: [north]", "--renew") == 0
    assert {name for name in before if keys()[name] != before[name]} == {"server", "north"}
    assert Path("kits/north/runs").exists()
    for name in ("north", "east", "server"):
        load_crt(Kit(f"kits/{name}").certificate).verify_directly_issued_by(load_crt(Kit("kits/007").root))

    shutil.rmtree("kits/authority")
    assert init("host: 192.0.2.7\nsites: [north, west]") == 2
    assert "authority is gone" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("sites: [a]", "host is missing"),
        ("host: h", "sites is missing"),
        ("host: h:8002\nsites: [a]", "The port has its own key"),
        ("host: h\nport: 0\nsites: [a]", "port cannot be 0"),
        ("host: h\nport: 70000\nsites: [a]", "at most 65535"),
        ("host: h\nsite: [a]", "Did you mean 'sites'"),
        ("host: h\nsites: [a, A]", "is taken"),
        ("host: h\nsites: [Server]", "is taken"),
        ("host: h\nsites: [../a]", "cannot name a site"),
        ("host: h\nsites: [a.b]", "cannot name a site"),
    ],
)
def test_a_bad_file_makes_no_kit(text, complaint, capsys):
    assert init(text) == 2
    assert complaint in capsys.readouterr().err and not Path("kits").exists()


@pytest.mark.parametrize(
    ("plan", "interface"),
    [({"host": "localhost"}, "localhost"), ({"host": "h"}, ""), ({"host": "h", "listen": "::1"}, "::1")],
)
def test_the_server_listens_on_loopback_alone_for_a_host_there(plan, interface):
    assert Plan(**plan, sites=["a"]).interface == interface


def test_a_kit_is_checked_before_use(monkeypatch, caplog):
    kit = make_kits(Plan("h", sites=["north"]), Path("kits"))["north"]
    with pytest.raises(ConfigError, match="is not a kit"):
        Kit("kits").check(as_server=True)
    with pytest.raises(ConfigError, match=r"the kit of 'north'\. Use easyfl-ext deploy site"):
        kit.check(as_server=True)
    with kit.locked(), pytest.raises(StorageError, match="Another process"), Kit(kit.path).locked():
        pass

    def travel(days):
        class Later(datetime):
            @classmethod
            def now(cls, zone):
                return datetime.now(zone) + timedelta(days)

        monkeypatch.setattr(kits, "datetime", Later)

    kit.check(as_server=False)
    assert "expires" not in caplog.text
    travel(340)
    kit.check(as_server=False)
    assert "certificate expires on" in caplog.text
    travel(361)
    with pytest.raises(ConfigError, match=r"expired on .* --renew"):
        kit.check(as_server=False)
    travel(3640)
    with pytest.raises(ConfigError, match="at the end of its life"):
        make_kits(Plan("h", sites=["north"]), Path("kits"), renew=True)
