"""The studies that a site has been asked to join, and what its people have decided on each."""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from easyfl_ext.deploy.protocol import Declined, Waiting
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.storage.files import json_ready, to_json, write_atomically, writing
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: The server fills these in from the sites' sizes. They spread the budget, and do not change it.
_FILLED_IN = ("privacy.sample_rate", "privacy.turns")


@dataclass
class Study:
    """The site writes `file`, and `deploy review` the decision beside it."""

    file: Path

    @property
    def id(self) -> str:
        return self.file.stem

    @property
    def record(self) -> Tree:
        return json.loads(self.file.read_bytes())

    @property
    def decision(self) -> Tree:
        file = self.file.with_suffix(".decision")
        return json.loads(file.read_bytes()) if file.exists() else {"status": "waiting"}

    def decide(self, status: str, reason: str = "") -> None:
        decision = {"status": status, "reason": reason, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
        write_atomically(self.file.with_suffix(".decision"), to_json(decision).encode())

    def covers(self, keys: Tree, run: str) -> bool:
        record = self.record
        known = record["keys"]
        changed = {key for key in {**known, **keys} if key not in known or key not in keys or known[key] != keys[key]}
        changed -= {key for key in _FILLED_IN if known.get(key, 0) is None}
        # Under privacy by client, the server's checks make the clients weigh equally.
        changed -= {key for key in changed if (key, keys.get(key)) == ("server.aggregation_strategy", "equal")}
        return not changed and record["run"] in ("", run)


class Studies:
    def __init__(self, home: Path) -> None:
        self._folder = home / "studies"
        self._latest: dict[str, Study] = {}

    def all(self) -> list[Study]:
        return sorted(map(Study, self._folder.glob("*.json")), key=lambda study: study.record["order"])

    def find(self, name: str) -> Study:
        studies = {study.id: study for study in self.all()}
        if name not in studies:
            raise ConfigError(f"This site has no study '{name}'. It may have been withdrawn. {suggest(name, studies)}")
        return studies[name]

    def require_approval(self, keys: Tree, run: str, describe: Callable[[], str], begins: bool = False) -> None:
        """An approval is for these keys alone, and for the first run that `begins` to train under it."""
        keys = json_ready(keys)
        digest = hashlib.sha256(to_json([keys, run]).encode()).hexdigest()
        study = self._latest.get(digest)
        if study is None or not study.file.exists():
            study = next((study for study in self.all() if study.covers(keys, run)), None)
            self._latest[digest] = study = study or self._add(keys, describe())
        decision, record = study.decision, study.record
        if decision["status"] == "declined":
            raise Declined(f"its reviewer has declined the study{': ' * bool(decision['reason'])}{decision['reason']}")
        if decision["status"] != "approved":
            raise Waiting(study.id)
        if record["run"] not in ("", run):
            del self._latest[digest]
            return self.require_approval(keys, run, describe, begins)
        if begins and not record["run"]:
            write_atomically(study.file, to_json(record | {"run": run}, indent=1).encode())

    def _add(self, keys: Tree, text: str) -> Study:
        """It takes the place of any that still waits, which its server has given up."""
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            for earlier in self.all():
                if earlier.decision["status"] == "waiting":
                    earlier.file.unlink()
        record = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "order": time.time(),
            "run": "",
            "keys": keys,
            "text": text,
        }
        # A server must have no say in it, or it could find other keys with an id that is approved.
        name = secrets.token_hex(6)
        write_atomically(file := self._folder / f"{name}.json", to_json(record, indent=1).encode())
        logger.info("Study %s waits for approval. Read it with easyfl-ext deploy review.", name)
        return Study(file)
