"""Writes docs/reference/conflicts.md from the table: python -m tests.conflicts_page"""

import re

from easyfl_ext import BaseClient, BaseServer, Need, load_config, registry
from easyfl_ext.conflicts import CONFLICTS, Combination, Setting
from easyfl_ext.inspection import is_built_in
from easyfl_ext.needs import IMPLIED, PRESUMED, needs_of
from tests.support import REPOSITORY

PAGE = REPOSITORY / "docs/reference/conflicts.md"
COLUMNS = {
    "Private by client": [Setting.CLIENT_PRIVACY],
    "Private by sample": [Setting.SAMPLE_PRIVACY],
    "Robust rules": [Setting.ROBUST_RULE],
    "Clipping": [Setting.CLIPPING],
    "Codecs": [Setting.CODEC],
    "Colluding attacks": [Need.HONEST_UPDATES, Setting.UPDATE_ATTACK],
    "Real sites": [Setting.SITES],
}
INTRODUCTION = """\
# What goes with what

<!-- Written from easyfl_ext/conflicts.py by: python -m tests.conflicts_page -->

`easyfl-ext check` takes a config as `run` does. It prints the plan, or exits with 2 and lists every conflict:

```console
$ easyfl-ext check algorithm=scaffold privacy.epsilon=2 privacy.clip_norm=1 stop.seconds=60
Error: This run has 2 problems:
- stop.seconds cannot go with privacy.unit=client: the time that rounds take tells of the clients. Unset it.
- ScaffoldClient, which sends extras, cannot go with privacy.unit=client: extras have no noise. \
Use another algorithm, or set privacy.unit=sample.
```

In Python it is `easyfl_ext.check(conf)`. A run makes the same checks before it makes its folder.
"""
DECLARING = """\
A client, a server, an attack or a codec lists what it needs in `needs`, and a rule in `register_aggregation`. A class
also has the needs of its bases and its mixins. Where they depend on the config, make `needs` a class method that takes
it. [Writing an algorithm](../guides/writing-an-algorithm.md#say-what-it-needs) has an example.

Some hooks imply a need. Those marked *presumed* do so only in a class that sets no `needs`: set it, even to `()`, to
say that yours does less. Nothing else is read from your code. A need that is neither declared nor implied is refused
when it is first used, as when a server reads `selected_clients` in a run that is private by client.
"""
ALSO_IMPLIED = {
    Need.FITS_DATA: ["a server's `arrange_data`, unless the class declares `ALL_DATA`"],
    Need.GROUPS: ["a server's `weights_for_client`"],
    Need.OWN_LOOP: ["a `train` without `run_epochs_calls`"],
    Need.HONEST_UPDATES: ["an attack's `collude`"],
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def as_code(text):
    return re.sub(r"needs = \{.*?\}|only_logs = True|\b[a-z]+[._][\w.]*\w(=\w+)?", r"`\g<0>`", text)


def named(traits):
    return "; ".join(f"`{trait.name}`" if isinstance(trait, Need) else as_code(trait.value) for trait in traits)


def algorithm_rows():
    for name in registry.algorithms:
        entry, conf = registry.algorithms[name], load_config({"algorithm": name})
        client, server = entry.client or BaseClient, entry.server or BaseServer
        if is_built_in(client) and is_built_in(server):
            needs = needs_of(client, "client", conf) | needs_of(server, "server", conf)
            needs |= {Setting.BATCH_NORM: ""} if conf.model == "lenet_bn" else {}
            verdicts = [Combination(needs | dict.fromkeys(traits, "")).conflicts() for traits in COLUMNS.values()]
            yield [f"`{name}`", *("no" if found else "yes" for found in verdicts)]


def need_rows():
    for need in Need:
        hooks = [
            f"a {kind}'s `{hook}`{remark}"
            for kinds, remark in ((IMPLIED, ""), (PRESUMED, " (presumed)"))
            for kind, implied in kinds.items()
            for hook in implied
            if implied[hook] is need
        ]
        hooks += ALSO_IMPLIED.get(need, [])
        yield [f"`{need.name}`", need.value, ", ".join(hooks)]


def page():
    conflicts = [[named(row.subjects), named(row.others), as_code(row.reason), as_code(row.fix)] for row in CONFLICTS]
    parts = [
        INTRODUCTION,
        "## Algorithms\n\nWith each algorithm's defaults. The data and the model may bring further conflicts.\n",
        table(["Algorithm", *COLUMNS], algorithm_rows()) + "\n",
        f"## Needs\n\n{DECLARING}",
        table(["`easyfl_ext.Need`", "The class", "Implied by"], need_rows()) + "\n",
        "## Conflicts\n",
        table(["Any of these", "cannot go with", "Reason", "Fix"], conflicts) + "\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
