"""The key of a site's DP-SGD turn. It follows from all that the turn depends on, lest two turns' noise cancel."""

import hashlib
from dataclasses import replace
from typing import cast

import yaml
from omegaconf import DictConfig

from easyfl_ext import messages
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.deploy.budget import Account
from easyfl_ext.privacy.streams import key_of_seed, portable_key
from easyfl_ext.storage.files import to_json
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.types import Tree
from easyfl_ext.version import predates


def turn_terms(account: Account, folder: RunFolder, conf: DictConfig, message: bytes, state: bytes | None) -> Tree:
    """What a DP-SGD turn is told. A turn with a secret key is charged first."""
    with folder.as_begun():
        if conf.privacy.noise_seed is not None or not account.noise_multiplier:
            key = key_of_seed(conf.seed if conf.privacy.noise_seed is None else conf.privacy.noise_seed)
        else:
            message, tree = _as_before(folder, conf, message) if predates(3) else (message, as_tree(conf))
            digest = hashlib.blake2b(key=folder.secret(), digest_size=32)
            for part in (message, state or b"", to_json(tree).encode()):
                digest.update(hashlib.sha256(part).digest())
            account.charge(key := digest.digest())
        return {"key": portable_key(key), "noise_multiplier": account.noise_multiplier, "steps": account.steps_a_turn}


def _as_before(folder: RunFolder, conf: DictConfig, message: bytes) -> tuple[bytes, Tree]:
    """The message and the config as an earlier release had them, which knew fewer keys."""
    stored = {"task_id": conf.task_id, **yaml.safe_load(folder.written_configs()[-1])}
    instruction = cast(messages.Instruction, messages.decode(message))
    # The site takes its own section in the place of this one, so the turn depends on nothing that is left out.
    privacy = {key: value for key, value in instruction.conf.get("privacy", {}).items() if key in stored["privacy"]}
    now = as_tree(conf)
    sent = _without_new_defaults(instruction.conf, stored | stored["client"], now | now["client"])
    return messages.encode(replace(instruction, conf=sent | {"privacy": privacy})), stored


def _without_new_defaults(sent: Tree, stored: Tree, now: Tree) -> Tree:
    """A new key with another value than the site's stays, as it makes another turn."""
    kept = {}
    for key, value in sent.items():
        if all(isinstance(tree.get(key), dict) for tree in (sent, stored, now)):
            kept[key] = _without_new_defaults(value, stored[key], now[key])
        elif key in stored or key not in now or value != now[key]:
            kept[key] = value
    return kept
