import os
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path
from unittest.mock import MagicMock

import pytest

pytest.importorskip("nvflare")

from nvflare.lighter.utils import load_crt

from easyfl_ext import ConfigError, StorageError
from easyfl_ext.cli import main
from easyfl_ext.deploy import kits, processes
from easyfl_ext.deploy.kits import Kit, Plan, make_kits, read_settings


def init(text="host: fl.example.org\nsites: [north, '007']", *flags):
    Path("federation.yaml").write_text(text)
    return main(["deploy", "init", "federation.yaml", *flags])


def keys():
    return {path.parts[1]: path.read_bytes() for path in Path("kits").rglob("*.key")}


@pytest.mark.slow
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
