"""What data that follows the seed is at seed 0. Seeds that share this drew their data from one source."""

import copy
import logging

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.contents import contents_of
from easyfl_ext.datasets.user_data import as_bundle
from easyfl_ext.errors import DataError
from easyfl_ext.planning import fingerprint
from easyfl_ext.planning.choices import is_built_in_data, means_unnamed
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.seeding import seeded
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
_CALLED_AGAIN = "The data function follows the seed, so a run calls it more than once"
_WAY_OUT = 'Mend that, or have it called once: return DataBundle(train, test, digest="v1").'


def origin_record(plan: RunPlan) -> Tree:
    """For run.json. Empty unless the data's own fingerprint differs by seed as much as it would by source."""
    conf, source = plan.conf, plan.source
    if plan.sites is not None or not (source.follows_seed and source.contents):
        return {}
    if conf.seed == 0:
        return {"origin": {"contents": source.contents}}
    logger.info("The data follows the seed, so it is also built at seed 0. A digest in its DataBundle saves that time.")
    # Twice, as samples that come from a generator of their own differ in any case.
    before, again = plan.data_record(), plan.data_record()
    try:
        contents = contents_of(_built(conf, 0))
    except Exception as error:
        logger.info("The data has no seed 0 (%r), so a report keeps its seeds apart.", error)
        contents = {}
    if not is_built_in_data(conf):
        # The function may leave something behind, such as a vocabulary, which must be that of the run's own seed.
        try:
            _built(conf, conf.seed)
        except Exception as error:
            raise DataError(f"{_CALLED_AGAIN}, and then it fails: {error!r}. {_WAY_OUT}") from error
        if before == again and fingerprint.difference(before, plan.data_record()):
            raise DataError(f"{_CALLED_AGAIN}, and then it changes in place what it gave before. {_WAY_OUT}")
    return {"origin": {"contents": contents}}


def source_of(manifest: Tree) -> fingerprint.Fingerprint | None:
    """What a stored run shares with all runs on its data, whatever their seeds. None if it has not recorded that."""
    data = manifest.get("data", {})
    if "origin" in manifest:
        return manifest["origin"] if manifest["origin"]["contents"] else data
    return data if fingerprint.names_its_source(data) else None


def _built(conf: DictConfig, seed: int) -> DataBundle:
    name, conf = conf.data.dataset, copy.deepcopy(conf)
    builder = registry.datasets.unnamed if means_unnamed(registry.datasets, name) else None
    conf.seed = seed
    with seeded(seed, "data"):
        return as_bundle((builder or registry.datasets[name])(conf))
