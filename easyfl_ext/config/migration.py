"""Configs of formats 1 and 2, in which a built-in key could be the user's own, and any unknown one passed."""

from easyfl_ext import registry
from easyfl_ext.config.checking import check_values
from easyfl_ext.config.resolve import PASSED_ON, full_schema, without_keys
from easyfl_ext.config.schema import OPTIONAL_SECTIONS
from easyfl_ext.errors import ConfigError
from easyfl_ext.types import Tree
from easyfl_ext.version import predates


def migrated(stored: Tree, has_own_classes: bool) -> Tree:
    """The stored run's config, with a list of the keys that only its own classes read. Nothing checks or uses those."""
    if not predates(3) or PASSED_ON in stored:
        return stored
    tree, schema = {key: value for key, value in stored.items() if key != "own_sections"}, full_schema()
    # Format 1 had none of the optional sections, and format 2 all but `site`.
    own = [*(stored.get("own_sections") or ()), "site"] if "own_sections" in stored or not predates(2) else None
    passed = [name for name in OPTIONAL_SECTIONS if name in tree and (own is None or name in own)]
    # The run has begun with these, so a value that the built-in key cannot take was not meant for it.
    disputed = {name: {name: tree[name]} for name in registry.algorithms if name in tree and name in schema}
    server = tree.get("server", {})
    disputed |= {f"server.{key}": {"server": {key: server[key]}} for key in ("mixing", "client_share") if key in server}
    for key, part in disputed.items():
        try:
            check_values(part, schema, [])
        except ConfigError:
            passed.append(key)
    if has_own_classes and tree.get("metrics"):
        # What the tasks cannot take of this key was left to those classes.
        passed.append("metrics")
    check_values(tree, without_keys(schema, passed), passed)
    return tree | {PASSED_ON: sorted(set(passed))} if passed else tree
